"""Random programs of registered ops, views, in-place writes and neighbours, against eager.

THUNDER_EXT_PROGRAMS sets how many run in all, and THUNDER_EXT_SEED which.
"""

import os
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import thunder_ext
from tests.support import assert_like_eager, define, jit, observe, randn, save_inputs
from thunder_ext.ops.layout import Layout

SHARDS = 12
PER_SHARD = -(-int(os.environ.get("THUNDER_EXT_PROGRAMS", "60")) // SHARDS)
SEED = int(os.environ.get("THUNDER_EXT_SEED", "0"))


def gated(x, y):
    return x * y.sigmoid()


def gate_backward(ctx, grad):
    x, y = ctx.saved_tensors
    return grad * y.sigmoid(), grad * x * y.sigmoid() * (1 - y.sigmoid())


def normed(x):
    return x * (x.square().mean(-1, True) + 0.1).rsqrt()


def mix_in_place(x, y):
    x.mul_(0.5)
    x.add_(y.clone())


def add_then_norm(x, residual):
    residual.add_(x.clone())
    x.copy_(normed(residual))


def make_ops():
    return {
        "gate": define("(Tensor x, Tensor y) -> Tensor", gated, backward=gate_backward, setup_context=save_inputs),
        "norm_into": define("(Tensor(a!) out, Tensor x) -> ()", lambda out, x: (out.copy_(normed(x)), None)[1]),
        "mix_": define("(Tensor(a!) x, Tensor y) -> ()", mix_in_place),
        "add_norm_": define("(Tensor(a!) x, Tensor(b!) residual) -> ()", add_then_norm),
    }


REFERENCES = {
    "gate": gated,
    "norm_into": lambda out, x: normed(x),
    "mix_": lambda x, y: 0.5 * x + y,
    "add_norm_": lambda x, residual: (normed(x + residual), x + residual),
}
# Each op twice: once with a reference, and once, as `<name>0`, with none.
OPS = make_ops() | {f"{name}0": op for name, op in make_ops().items()}

# Every value is a matrix. {a} and {b} have one shape.
PURE = [
    *("gate({a}, {b})", "gate({a}, {b})", "gate0({a}, {b})", "{a} + {b}", "{a} * {b}.tanh()", "{a}.sin()"),
    *("{a} - {a}.mean(0, keepdim=True)", "{a}.clone()", "{a}.flip(0)", "{a}.double().float()", "torch.zeros_like({a})"),
]
VIEWS = [
    *("{a}.t()", "{a}[:2]", "{a}[2:]", "{a}[:, 2:]", "{a}[:, ::2]", "{a}.chunk(2, -1)[0]", "{a}.reshape(2, -1)"),
    *("{a}.contiguous()", "{a}.float()", "{a}.unsqueeze(0)[0]", "{a}.detach()"),
]
BUILT_IN_WRITES = ["{a}.add_({b})", "{a}.mul_(0.5)", "{a}.copy_({b})", "{a}[0] = {b}[1]", "{a}.zero_()", "{a}.sin_()"]
OP_WRITES = [
    f"{name}{suffix}({{a}}, {{b}})" for name in ("norm_into", "mix_", "add_norm_") for suffix in ("", "", "0")
] + ["{new} = torch.empty_like({a}); norm_into({new}, {a})"]
INPUTS = {
    "apart": lambda: (randn(4, 4), randn(4, 4)),
    "strided": lambda: (randn(4, 8)[:, 2:6], randn(4, 4).t()),
    "one storage": lambda: tuple(randn(2, 4, 4)),
    "overlapping": lambda: ((base := randn(6, 4))[:4], base[2:]),
}


@st.composite
def programs(draw, shard):
    """Source text and inputs. Each line is tried in eager as it is drawn, and dropped if eager refuses it."""
    torch.manual_seed(0)
    # Hypothesis starts each run with its simplest choices, and a short run would get no further.
    rng = random.Random(f"{SEED} {shard} {draw(st.integers(0, 2**32))}")
    trains = rng.random() < 0.3
    x, y = INPUTS["apart" if trains else rng.choice(sorted(INPUTS))]()
    args = (x, y, randn(4, 4, grad=trains))
    lines, values = ["v0 = gate(w, y)"], {"x": x, "y": y, "v0": randn(4, 4)}
    templates = PURE + VIEWS * 2 + (BUILT_IN_WRITES * 3 + OP_WRITES if trains else BUILT_IN_WRITES + OP_WRITES * 2)
    for _ in range(rng.randint(5, 14)):
        template = rng.choice(templates)
        a = rng.choice(list(values))
        b = rng.choice([name for name, value in values.items() if value.shape == values[a].shape])
        if template in BUILT_IN_WRITES and "{b}" in template and partly_overlap(values[a], values[b]):
            continue  # Eager's own result is undefined.
        new = f"v{len(lines)}"
        line = (f"{{new}} = {template}" if template in PURE + VIEWS else template).format(a=a, b=b, new=new)
        names = [*values, new] if line.startswith(f"{new} =") else [*values]
        # A gradient through an op that writes in place is an error.
        if trains and (template in OP_WRITES or rng.random() < 0.2):
            line = f"with torch.no_grad(): {line}"
        try:
            result = observe(compiled(source([*lines, line], names)), args, {})["result"]
        except (RuntimeError, IndexError):
            continue
        if result[-1].numel() and all(tensor.isfinite().all() for tensor in result):
            lines.append(line)
            values = dict(zip(names, result))
    returned = rng.sample(list(values), rng.randint(1, len(values)))
    return source(lines, [f"{name} + 0" if trains else name for name in returned]), args


def partly_overlap(a, b):
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return shared and Layout.of(a) != Layout.of(b) and Layout.of(a).may_overlap(Layout.of(b))


def source(lines, returned):
    return "\n    ".join(["def program(x, y, w):", *lines, f"return ({', '.join(returned)},)"])


def compiled(text):
    namespace = {"torch": torch, **OPS}
    exec(text, namespace)
    return namespace["program"]


@pytest.mark.nvfuser
@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs_give_eagers_results(shard, record_property):
    for name, op in OPS.items():
        thunder_ext.register(op, reference=REFERENCES.get(name))
    ran, fused = set(), []

    @hypothesis.seed(SEED * SHARDS + shard)
    @hypothesis.settings(
        max_examples=PER_SHARD,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(programs(shard))
    def run(program):
        text, args = program
        hypothesis.note(f"{text}\n{[(arg.stride(), arg.storage_offset(), arg.requires_grad) for arg in args]}")
        fn = compiled(text)
        jitted = jit(fn)
        assert_like_eager(jitted, fn, *args)
        ran.add((text, *(arg.stride() for arg in args)))
        fused.extend(call for call in thunder_ext.explain(jitted).calls if call.fused)

    run()
    record_property("programs", len(ran))
    assert fused
