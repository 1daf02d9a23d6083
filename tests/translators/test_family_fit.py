"""Fitting a family to an op's own schema."""

import dataclasses
import re

import pytest
import torch
from torch.nn import functional as F

import thunder_ext
from tests.support import DEVICE, jit, randn, regions, unique_name
from thunder_ext import OptionError, RegistrationError, explain, testing
from thunder_ext.ops.operator import resolve
from thunder_ext.translators import Family, add_rms_norm, gemma_rms_norm, quantize, rms_norm, rope, swiglu


def define(schema, kernel=lambda *args: None):
    mutated = re.findall(r"!\)\?? (\w+)", schema)
    op = torch.library.custom_op(unique_name(), kernel, mutates_args=mutated, schema=schema)
    op.register_fake(kernel)
    return op


def fit(family, schema):
    return family.fit(resolve(define(schema)).schema)


def norm(x, weight, eps):
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps).to(x.dtype)


def assert_fuses_and_agrees(op, fn, *args):
    jitted = jit(fn)
    theirs, ours = ([arg.clone() for arg in args] for _ in range(2))
    torch.testing.assert_close((jitted(*ours), ours), (fn(*theirs), theirs))
    testing.assert_fused(jitted, op)
    return jitted


def reason(op, *args):
    return explain(lambda *args: op(*args), *args).calls[0].reason


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("family", "schema", "order"),
    [
        (rms_norm, "(Tensor input, Tensor gamma, float epsilon)", "xwe"),
        (rms_norm, "(float eps, Tensor weight, Tensor input)", "ewx"),
        (rms_norm.map(weight="gamma"), "(Tensor gamma, Tensor input, float epsilon)", "wxe"),
        (rms_norm.fix(eps=0.5), "(Tensor input, Tensor gamma)", "xw"),
        (rms_norm.map(eps="absent").fix(eps=0.5), "(Tensor input, Tensor gamma)", "xw"),
        (rms_norm.fix(eps=9.0).map(eps="epsilon"), "(Tensor input, Tensor gamma, float epsilon)", "xwe"),
        (rms_norm.ignore(block=64), "(Tensor input, int block, Tensor gamma, float epsilon)", "xbwe"),
    ],
    ids=["by order", "by name", "map", "fix", "fix after map", "map after fix", "ignore"],
)
def test_arguments_reach_their_parameters(family, schema, order):
    def kernel(*args):
        given = dict(zip(order, args))
        return norm(given["x"], given["w"], 0.5)

    op = define(f"{schema} -> Tensor", kernel)
    thunder_ext.register(op, family)

    def fn(x, w):
        given = {"x": x, "w": w, "e": 0.5, "b": 128}
        return op(*[given[letter] for letter in order])

    assert_fuses_and_agrees(op, fn, randn(3, 8), randn(8))


@pytest.mark.nvfuser
def test_keyword_only_argument():
    op = define("(Tensor x, Tensor w, *, float eps) -> Tensor", lambda x, w, *, eps: norm(x, w, eps))
    thunder_ext.register(op, rms_norm)
    assert_fuses_and_agrees(op, lambda x, w: op(x, w, eps=0.5), randn(3, 8), randn(8))


@pytest.mark.nvfuser
def test_only_if_declines_other_values():
    op = define("(Tensor x, Tensor w, str mode, int[] dims) -> Tensor", lambda x, w, *_: norm(x, w, 1e-6))
    thunder_ext.register(op, rms_norm.only_if(mode="fast", dims=(-1,)))
    x, w = randn(3, 8), randn(8)
    assert reason(op, x, w, "fast", [-1]) is None
    assert reason(op, x, w, "slow", [-1]) == "rms_norm needs `mode` to be 'fast'"
    assert reason(op, x, w, "fast", [0]) == "rms_norm needs `dims` to be (-1,)"


@pytest.mark.nvfuser
def test_none_for_a_required_tensor_declines():
    op = define("(Tensor x, Tensor? skip) -> (Tensor, Tensor)", lambda x, skip: (x + 1, x + 2))
    thunder_ext.register(op, add_rms_norm)
    assert reason(op, randn(3, 8), None) == "add_rms_norm needs a tensor for `skip`"


def out_variant():
    def kernel(out, x, w, eps):
        out.copy_(norm(x, w, eps).view(out.shape))

    op = define("(Tensor(a!) out, Tensor x, Tensor w, float eps) -> ()", kernel)
    thunder_ext.register(op, rms_norm.writes("out"))
    return op


@pytest.mark.nvfuser
def test_out_variant_fuses_with_its_neighbours():
    op = out_variant()

    def fn(x, w):
        out = torch.empty_like(x)
        op(out, x.sin(), w, 0.5)
        return out.cos()

    assert len(regions(assert_fuses_and_agrees(op, fn, randn(3, 8), randn(8)))) == 1
    testing.check(op)


@pytest.mark.nvfuser
def test_destination_of_another_shape_declines():
    assert reason(out_variant(), randn(24), randn(3, 8), randn(8), 0.5) == "`out` has shape [24], not [3, 8]"


@pytest.mark.nvfuser
@pytest.mark.parametrize("names", [("input", "residual"), ("residual", "input")])
def test_in_place_op_fuses_whatever_its_order(names):
    def kernel(first, second, w, eps):
        x, residual = (first, second) if names[0] == "input" else (second, first)
        x.copy_(norm(residual.add_(x), w, eps))

    op = define(f"(Tensor(a!) {names[0]}, Tensor(b!) {names[1]}, Tensor w, float eps) -> ()", kernel)
    thunder_ext.register(op, add_rms_norm.updates("input", "residual"))

    def fn(a, b, w):
        a, b = a.sin(), b.cos()
        op(a, b, w, 0.5)
        return a * 2, b * 3

    assert len(regions(assert_fuses_and_agrees(op, fn, randn(3, 8), randn(3, 8), randn(8)))) == 1
    assert_fuses_and_agrees(op, lambda a, b, w: op(a, b, w, 0.5), randn(3, 8), randn(3, 8), randn(8))


@pytest.mark.nvfuser
def test_op_that_updates_one_result_and_returns_the_other():
    def kernel(x, residual, w):
        total = x + residual
        x.copy_(norm(total, w, 1e-6))
        return total

    op = define("(Tensor(a!) x, Tensor residual, Tensor w) -> Tensor", kernel)
    thunder_ext.register(op, add_rms_norm.updates("x"))
    assert_fuses_and_agrees(op, lambda *args: op(*args), randn(3, 8), randn(3, 8), randn(8))


def assert_fused_gradients_agree(op, family, eager, *args):
    translation = dataclasses.replace(family.fit(resolve(op).schema), reference=None)
    thunder_ext.register(op, translation, backward="fused")
    jitted = jit(lambda *args: op(*args))
    found = []
    for fn in (jitted, eager):
        outputs = fn(*args)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = sum((output * (position + 1)).sin().sum() for position, output in enumerate(outputs))
        found.append((outputs, torch.autograd.grad(loss, args)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert explain(jitted).calls[0].backward == "fused"


@pytest.mark.nvfuser
@pytest.mark.parametrize("positions", [(1, 0), (0,)])
def test_returns_chooses_results_and_their_gradients(positions):
    def kernel(x, residual, w):
        results = norm(x + residual, w, 1e-6), x + residual
        return tuple(results[i] for i in positions) if len(positions) > 1 else results[positions[0]]

    op = define(f"(Tensor x, Tensor residual, Tensor w) -> ({', '.join('Tensor' for _ in positions)})", kernel)
    args = randn(3, 8, grad=True), randn(3, 8, grad=True), randn(8, grad=True)
    assert_fused_gradients_agree(op, add_rms_norm.returns(*positions), kernel, *args)


@pytest.mark.nvfuser
def test_a_result_that_is_not_returned_adds_no_nan_to_the_gradients():
    op = define("(Tensor x, Tensor residual) -> Tensor", lambda x, residual: x + residual)
    thunder_ext.register(op, add_rms_norm.returns(1), backward="fused")
    x, jitted = randn(3, 8), jit(lambda x, residual: op(x, residual))
    x[1, 2] = torch.inf
    jitted(x.requires_grad_(), randn(3, 8)).sum().backward()
    assert torch.equal(x.grad, torch.ones_like(x))
    assert explain(jitted).calls[0].backward == "fused"


@pytest.mark.nvfuser
def test_argument_that_feeds_two_parameters_gets_both_gradients():
    kernel = lambda x: F.silu(x) * x
    op = define("(Tensor x) -> Tensor", kernel)
    assert_fused_gradients_agree(op, swiglu.map(gate="x", up="x"), kernel, randn(3, 8, grad=True))


def test_samples_are_those_that_the_op_can_take():
    family = rms_norm.writes("out").ignore(block=64).only_if(mode="fast")
    translation = fit(family, "(int block, Tensor x, Tensor w, str mode, Tensor(a!) out) -> ()")
    samples = list(translation.samples(torch.float16, DEVICE))
    # The family's third sample has no weight.
    assert len(samples) == 2
    for block, x, w, mode, out in samples:
        assert (block, mode, w.shape, out.shape, out.dtype) == (64, "fast", x.shape[-1:], x.shape, torch.float16)
    # Without `rotary_dim`, the checker declines the partial sample.
    assert len(list(fit(rope, "(Tensor x, Tensor cos, Tensor sin) -> Tensor").samples(torch.float16, DEVICE))) == 2


@pytest.mark.parametrize(
    ("family", "schema", "message"),
    [
        (rms_norm.map(x="input"), "(Tensor x) -> Tensor", "the op has no argument 'input'"),
        (rms_norm.only_if(mode=1), "(Tensor x) -> Tensor", "the op has no argument 'mode'"),
        (rms_norm.ignore(block=1), "(Tensor x) -> Tensor", "the op has no argument 'block'"),
        (rms_norm.writes("out"), "(Tensor x) -> Tensor", "the op has no argument 'out'"),
        (rms_norm, "(Tensor(a!) out, Tensor x) -> ()", "the op mutates ['out'], and results go into []"),
        (rms_norm.updates("x"), "(Tensor x) -> Tensor", "the op mutates [], and results go into ['x']"),
        (rms_norm, "(Tensor x, Tensor w, float e, float o, bool r, int n) -> Tensor", "takes the op's argument 'n'"),
        (rms_norm.writes("x"), "(Tensor(a!) x) -> ()", "or .updates(...) in place of .writes(...)"),
        (swiglu, "(Tensor x) -> Tensor", "nothing supplies 'up'"),
        (rms_norm, "(Tensor x, float epsilon) -> Tensor", "would get the op's float 'epsilon'"),
        (rms_norm, "(Tensor x, Tensor w, Tensor bias) -> Tensor", "would get the op's Tensor 'bias'"),
        (rms_norm, "(Tensor x, Tensor w, float eps, bool in_place) -> Tensor", "would get the op's bool 'in_place'"),
        (rms_norm, "(Tensor x, Tensor w, float eps, SymInt? block) -> Tensor", "its 'offset' is a float, and would"),
        (rms_norm.fix(eps=1e-5), "(Tensor x, Tensor w, float eps) -> Tensor", "'eps' is fixed, and the op has"),
        (gemma_rms_norm, "(Tensor x, Tensor w, float offset) -> Tensor", "'offset' is fixed, and the op has"),
    ],
)
def test_misfit_is_refused_at_registration(family, schema, message):
    with pytest.raises(RegistrationError, match=f"does not fit the schema of scratch::.*{re.escape(message)}"):
        thunder_ext.register(define(schema), family)


@pytest.mark.parametrize("method", [rms_norm.map, rms_norm.fix])
def test_unknown_parameter_is_refused(method):
    with pytest.raises(OptionError, match=r"rms_norm\(x, weight, eps, .*\) has no parameter 'epsilon'"):
        method(epsilon="e")


WITH_OPTIONS = "(Tensor x, str mode, int[] dims) -> Tensor"
WRONG_OPTIONS = {
    "fix: eps='1e-5' is of type str. Pass a value of type float": lambda: rms_norm.fix(eps="1e-5"),
    "fix: eps=True is of type bool": lambda: rms_norm.fix(eps=True),
    "fix: round_before_weight='no' is of type str": lambda: rms_norm.fix(round_before_weight="no"),
    "fix: rotary_dim=8.0 is of type float. Pass a value of type int | None": lambda: rope.fix(rotary_dim=8.0),
    "fix: dtype='int8' is of type str": lambda: quantize.fix(dtype="int8"),
    "fix: weight=1.0 is of type float": lambda: rms_norm.fix(weight=1.0),
    "fix: weight is a tensor": lambda: rms_norm.fix(weight=torch.ones(3)),
    "map: eps=1e-05 is of type float": lambda: rms_norm.map(eps=1e-5),
    "only_if: mode is a tensor": lambda: rms_norm.only_if(mode=torch.ones(3)),
    "mode=1 is of type int": lambda: fit(rms_norm.only_if(mode=1, dims=[1]), WITH_OPTIONS),
    "dims=['1'] is of type list": lambda: fit(rms_norm.ignore(mode="a", dims=["1"]), WITH_OPTIONS),
    "the op has no argument 'mod'": lambda: fit(rms_norm.ignore(mod="a"), WITH_OPTIONS),
    "writes: name=['out'] is of type list": lambda: rms_norm.writes(["out"]),
    "updates: 'x' already takes a result": lambda: add_rms_norm.writes("x").updates("x"),
    "writes: no result is left for 'b'": lambda: rms_norm.writes("a", "b"),
    "returns: position=(1, 0) is of type tuple": lambda: add_rms_norm.returns((1, 0)),
    "returns: position=True is of type bool": lambda: add_rms_norm.returns(True),
    "returns: there is no result 2. Pass 0 to 1": lambda: add_rms_norm.returns(2),
    "is of type function. Pass a str": lambda: Family(norm, norm, norm),
    "reference=None is of type NoneType": lambda: Family("mine", norm, None),
    "samples=[] is of type list": lambda: Family("mine", norm, norm, samples=[]),
    "hides its parameters": lambda: Family("mine", norm, torch.sin),
    "'cheker' is an unknown option": lambda: Family("mine", norm, norm, cheker=norm),
}


@pytest.mark.parametrize("message", WRONG_OPTIONS)
def test_wrong_option_is_refused(message):
    with pytest.raises(OptionError, match=re.escape(message)):
        WRONG_OPTIONS[message]()


def test_fix_takes_what_the_annotation_allows():
    def reference(x, anything, unknown: "Absent", sizes: list[int], scale: float = None): ...  # noqa: F821, RUF013

    given = {"anything": "a", "unknown": 1, "sizes": (1, 2), "scale": None}
    assert Family("mine", reference, reference).fix(**given)._mapping.fixed == given
    given = {"scale": 1, "zero_point": None, "dtype": torch.int8}
    assert quantize.fix(**given)._mapping.fixed == given
