"""Liger's real kernels and modules: on a GPU, or on a CPU with TRITON_INTERPRET=1."""

import os
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

import thunder_ext
from tests.support import DEVICE, ON_GPU, assert_like_eager, compiled, randn, tensors_in
from tests.translators.bound_ops import (
    BY_NAME,
    INTERPRETS_TRITON,
    RUNS_TRITON,
    call_of,
    installed,
    is_liger,
    samples_of,
    under_plugin,
)
from thunder_ext import explain, testing
from thunder_ext.upstream.liger import LINEAR_CROSS_ENTROPY

NAMES = {name.split("::")[0].rpartition(".")[2]: name for name in BY_NAME if is_liger(name)}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
(runs_triton,) = RUNS_TRITON
BF16 = torch.bfloat16


@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.skipif(ON_GPU or INTERPRETS_TRITON, reason="this process runs Triton's kernels itself")
def test_everything_under_tritons_interpreter():
    pytest.importorskip("liger_kernel")
    here = Path(__file__)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "liger", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, here, here.with_name("test_bindings.py")],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    assert " 1 skipped" in done.stdout.splitlines()[-1]


def copies(args, grad=False):
    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(grad and value.is_floating_point())

    return [*map(copy, args)]


@runs_triton
@pytest.mark.parametrize("short", NAMES)
def test_fused_backward_agrees_with_ligers(short):
    function = installed(NAMES[short])
    thunder_ext.register(function, backward="fused")
    args, _ = samples_of(NAMES[short], torch.float32)[-1]
    testing.check(function, *args)
    jitted = under_plugin(call_of(function))
    # Liger's rope has no gradient for its angles.
    trained = 2 if short == "rope" else len(args)
    jitted(*copies(args[:trained], grad=True), *args[trained:])
    assert [(call.fused, call.backward) for call in explain(jitted).calls] == [(True, "fused")]


@runs_triton
@pytest.mark.parametrize("short", NAMES)
def test_the_original_backward_gives_ligers_gradients_and_spares_its_inputs(short):
    function = installed(NAMES[short])
    args, _ = samples_of(NAMES[short], torch.float32)[-1]
    trained = 2 if short == "rope" else len(args)

    def gradients(fn, given):
        results = [y for y in tensors_in(fn(*given)) if y.requires_grad]
        loss = sum((y * y.detach().cos()).sum() for y in results)
        return torch.autograd.grad(loss, [x for x in tensors_in(given) if x.requires_grad])

    ours, theirs = ([*copies(args[:trained], grad=True), *args[trained:]] for _ in range(2))
    got = gradients(jitted := under_plugin(call_of(function)), ours)
    expected = gradients(lambda *given: function.apply(*tree_map_only(torch.Tensor, torch.clone, given)), theirs)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    assert all(map(torch.equal, tensors_in(ours), tensors_in(args)))
    assert [(call.fused, call.backward) for call in explain(jitted).calls] == [(True, "recomputed")]


@runs_triton
@pytest.mark.parametrize(("backward", "reported"), [("original", "recomputed"), ("fused", "fused")])
def test_modules_fuse_with_right_gradients(backward, reported):
    installed(NAMES["rms_norm"])
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP

    config = SimpleNamespace(hidden_size=32, intermediate_size=48, hidden_act="silu")
    model = torch.nn.Sequential(LigerRMSNorm(32), LigerSwiGLUMLP(config)).to(DEVICE)
    torch.nn.init.normal_(model[0].weight)
    jitted, x, cotangent = under_plugin(model, backward=backward), randn(2, 5, 32, grad=True), randn(2, 5, 32)

    def run(module):
        y = module(x)
        return y, torch.autograd.grad(y, [x, *model.parameters()], cotangent.clone())

    torch.testing.assert_close(run(jitted), run(model), rtol=1e-4, atol=1e-5)
    assert [(call.fused, call.backward) for call in explain(jitted).calls] == [(True, reported)] * 2


def target():
    return torch.tensor([0, 8, -100, 3], device=DEVICE)


def rope(*table):
    return randn(2, 3, 5, 8), randn(2, 1, 5, 8, dtype=BF16), randn(*table), randn(*table)


ACCEPTED = {
    "no weight": ("rms_norm", lambda: (randn(4, 16, dtype=BF16), None, 1e-6)),
    "float32 weight": ("rms_norm", lambda: (randn(4, 16, dtype=BF16), randn(16), 1e-6, 1.0, "llama")),
    "no casts": ("rms_norm", lambda: (randn(4, 16), randn(16), 1e-6, 0.5, "none")),
    "one entry per pair": ("rope", lambda: (*rope(5, 4), None, 1, 8)),
    "all ignored": ("cross_entropy", lambda: (randn(4, 9), torch.full_like(target(), -100), None)),
    "float32 loss": (
        "cross_entropy",
        lambda: (randn(4, 9, dtype=BF16), target(), None, -100, 0.0, 0.0, "sum", None, *[False] * 3, torch.float32),
    ),
}


@runs_triton
@pytest.mark.parametrize("case", ACCEPTED)
def test_other_accepted_calls(case):
    short, arguments = ACCEPTED[case]
    function, args = installed(NAMES[short]), arguments()
    jitted = under_plugin(call_of(function))
    torch.testing.assert_close(jitted(*copies(args)), function.apply(*copies(args)))
    testing.assert_fused(jitted, function)


DECLINED = {
    "`residual` is torch.float32": (
        "fused_add_rms_norm",
        lambda: (randn(4, 16, dtype=BF16), randn(4, 16), randn(16), 1e-6),
    ),
    "is not 1": ("swiglu", lambda: (randn(4, 16), randn(4, 16), 0.5, 2.0)),
    "`up` is torch.float32": ("geglu", lambda: (randn(4, 16, dtype=BF16), randn(4, 16))),
    "`cos` has shape [2, 1, 5, 8]": ("rope", lambda: rope(2, 1, 5, 8)),
    "class weights": ("cross_entropy", lambda: (randn(4, 9), target(), randn(9).abs())),
    "`lse_square_scale`": (
        "cross_entropy",
        lambda: (randn(4, 9, dtype=BF16), target(), None, -100, 1e-2, 0.1, "none", None, True, True, True),
    ),
    "`return_token_accuracy`": (
        "cross_entropy",
        lambda: (randn(4, 9), target(), None, -100, 0.0, 0.0, "mean", None, False, True),
    ),
}


@runs_triton
@pytest.mark.parametrize("reason", DECLINED)
def test_declined_call_runs_ligers_kernel(reason):
    """The trace takes this call's shapes and dtypes from the binding, and a wrong one is an error."""
    short, arguments = DECLINED[reason]
    function, args = installed(NAMES[short]), arguments()
    jitted = under_plugin(call_of(function))
    torch.testing.assert_close(jitted(*copies(args)), function.apply(*copies(args)), rtol=0, atol=0)
    testing.assert_not_fused(jitted, function, reason)


@runs_triton
@pytest.mark.parametrize("backward", ["original", "fused"])
def test_fused_cross_entropy_leaves_the_logits(backward):
    """Liger's own kernel replaces them by their gradient."""
    function = installed(NAMES["cross_entropy"])
    logits, labels = randn(4, 9, grad=True), target()
    before = logits.detach().clone().requires_grad_()
    jitted = under_plugin(lambda logits, labels: function.apply(logits, labels, None)[0], backward=backward)
    jitted(logits, labels).backward()
    torch.nn.functional.cross_entropy(before, labels).backward()
    assert torch.equal(logits, before)
    torch.testing.assert_close(logits.grad, before.grad)


def loss_and_gradient(run, logits, *others):
    (logits,) = copies([logits], grad=True)
    loss = run(logits, *others)[0]
    return loss, torch.autograd.grad(loss.sum() * 3, logits)[0]


@runs_triton
@pytest.mark.parametrize("softcap", [None, 30.0, 100.0])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("case", ["an ignored NaN", "saturated"])
def test_cross_entropy_at_its_edges(case, reduction, softcap):
    function, logits, labels = installed(NAMES["cross_entropy"]), randn(4, 9), target()
    if case == "saturated":
        logits[[0, 1, 3], [0, 8, 3]] += 22
    else:
        logits[2, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    args = logits, labels, None, -100, 0.0, 0.0, reduction, softcap
    jitted, expected = under_plugin(call_of(function), backward="fused"), loss_and_gradient(function.apply, *args)
    assert expected[0].sum() > 0
    torch.testing.assert_close(loss_and_gradient(jitted, *args), expected, rtol=1e-4, atol=0)
    assert [(call.fused, call.backward) for call in explain(jitted).calls] == [(True, "fused")]


@runs_triton
@pytest.mark.parametrize("front", [compiled, under_plugin])
@pytest.mark.parametrize("how", ["set_impl", "LIGER_KERNEL_IMPL", "LIGER_KERNEL_IMPL_SWIGLU", "LIGER_KERNEL_BACKEND"])
def test_the_users_choice_of_implementation_is_followed(monkeypatch, front, how):
    function = installed(NAMES["swiglu"])
    from liger_kernel import functional
    from liger_kernel.backends import registry

    dispatch = sys.modules["liger_kernel.backends.dispatch"]
    registry.list_registered("swiglu")
    mine = registry.OpImpl("swiglu", "mine", forward=lambda a, b, *others, **mode: a - b, preference_rank=999)
    monkeypatch.setitem(registry._REGISTRY, ("swiglu", "mine"), mine)

    def choose(name):
        dispatch.set_impl(name or None) if how == "set_impl" else monkeypatch.setenv(how, name)

    runner, a, b = front(lambda a, b: functional.swiglu(a + 1, b)), randn(4, 16), randn(4, 16)
    try:
        for name in ("", "triton", "mine", ""):
            choose(name)
            torch.testing.assert_close(runner(a, b), a + 1 - b if name == "mine" else function.apply(a + 1, b))
            if name == "triton":
                testing.assert_fused(runner, function)
        choose("absent")
        with pytest.raises(dispatch.ImplNotAvailableError, match="absent"):
            runner(a, b)
    finally:
        choose("")
        dispatch.clear_available_cache()


@runs_triton
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, BF16][: 1 + ON_GPU], ids=str)
def test_the_linear_cross_entropy_runs_in_large_chunks(reduction, has_bias, dtype, monkeypatch):
    monkeypatch.setattr("thunder_ext.frontends.dynamo.loss._WORTH_IT", 1)
    monkeypatch.setattr("thunder_ext.runtime.linear_loss._LEAST_ROWS", 3)
    monkeypatch.setattr("thunder_ext.runtime.linear_loss._MOST_BYTES", 1)
    function = installed(LINEAR_CROSS_ENTROPY)

    def fn(x, weight, labels, bias):
        return function.apply(x.tanh() / 4, weight, labels, bias, None, -100, 0.0, 0.0, reduction)[0] / 4

    runner = compiled(fn)
    for count, is_ignored in ((7, False), (10, False), (8, False), (8, True)):
        labels = torch.randint(48, (count,), device=DEVICE)
        labels[: count if is_ignored else 2] = -100
        x, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in ((count, 16), (48, 16), (48,)))
        with warnings.catch_warnings():
            warnings.simplefilter("error", thunder_ext.FallbackWarning)
            assert_like_eager(runner, fn, x, weight, labels, bias if has_bias else None)
        assert "large chunks" in explain(runner).calls[0].reason
