"""Random programs of registered ops, views, writes and neighbours, in layers and at varying sizes, against eager.

THUNDER_EXT_PROGRAMS sets how many run in all, and THUNDER_EXT_SEED which.
"""

import os
import random
import textwrap

import pytest
import torch

import thunder_ext
from tests.support import assert_like_eager, compiled, define, jit, observe, randn, save_inputs
from thunder_ext.frontends.dynamo import layers
from thunder_ext.ir import program as programs
from thunder_ext.ir import staging
from thunder_ext.ir.passes import components
from thunder_ext.ops.layout import Layout

COUNT = int(os.environ.get("THUNDER_EXT_PROGRAMS", "50"))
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
    *("{a}[:1].expand_as({b}).cos()", "{a}[:, None].expand(-1, 2, -1).flatten(0, 1)", "{a}.softmax(-1)"),
    "{a} + torch.cat([-{a}.chunk(2, -1)[1], {a}.chunk(2, -1)[0]], -1) * {b}[:1]",
]
VIEWS = [
    *("{a}.t()", "{a}[:2]", "{a}[2:]", "{a}[:, 2:]", "{a}[:, ::2]", "{a}.chunk(2, -1)[0]", "{a}.reshape(2, -1)"),
    *("{a}.contiguous()", "{a}.float()", "{a}.unsqueeze(0)[0]", "{a}.detach()", "{a}[:, :1].expand_as({b})"),
]
BUILT_IN_WRITES = ["{a}.add_({b})", "{a}.mul_(0.5)", "{a}.copy_({b})", "{a}[0] = {b}[1]", "{a}.zero_()", "{a}.sin_()"]
OP_WRITES = [
    f"{name}{suffix}({{a}}, {{b}})" for name in ("norm_into", "mix_", "add_norm_") for suffix in ("", "", "0")
] + ["{new} = torch.empty_like({a}); norm_into({new}, {a})"]
INPUTS = {
    "apart": lambda n: (randn(n, n), randn(n, n)),
    "strided": lambda n: (randn(n, 2 * n)[:, 2 : n + 2], randn(n, n).t()),
    "one storage": lambda n: tuple(randn(2, n, n)),
    "overlapping": lambda n: ((base := randn(n + 2, n))[:n], base[2:]),
}
LAYERS = 3


class Program:
    """Each line is tried in eager as it is drawn, at every size, and dropped if eager refuses it."""

    def __init__(self, rng):
        self._rng, self.trains = rng, rng.random() < 0.35
        self.sizes = rng.sample([4, 6, 10], 2) if rng.random() < 0.25 else [4]
        self.is_layered = rng.random() < 0.12
        layout = "apart" if self.trains else rng.choice(sorted(INPUTS))
        self.arguments = [(*INPUTS[layout](n), randn(n, n, grad=self.trains)) for n in self.sizes]
        self._lines, self._names = ["v0 = gate(w, y)"], ["x", "y", "v0"]
        self._values = self._tried(self._lines, self._names)
        for _ in range(rng.randint(3, 6) if self.is_layered else rng.randint(4, 12)):
            self._draw_line()
        returned = rng.sample(self._names, rng.randint(1, min(4, len(self._names))))
        self.text = self._source(self._lines, returned)
        # A gradient through a returned view may be one that eager refuses.
        if self._tried(self._lines, returned) is None:
            self.text = self._source(self._lines, self._names)

    def _draw_line(self):
        rng, values = self._rng, self._values
        writes = BUILT_IN_WRITES * 3 + OP_WRITES if self.trains else BUILT_IN_WRITES + OP_WRITES * 2
        template, a, new = rng.choice(PURE * 2 + VIEWS * 2 + writes), rng.choice(self._names), f"v{len(self._lines)}"
        b = rng.choice([name for name in self._names if all(at[name].shape == at[a].shape for at in values)])
        if template in BUILT_IN_WRITES and "{b}" in template and any(partly_overlap(at[a], at[b]) for at in values):
            return  # Eager's own result is undefined.
        if template in BUILT_IN_WRITES and "{b}" in template and any(0 in at[a].stride() for at in values):
            return  # Eager skips a copy of an expanded tensor onto itself, and Dynamo refuses it.
        line = (f"{{new}} = {template}" if template in PURE + VIEWS else template).format(a=a, b=b, new=new)
        names = [*self._names, new] if line.startswith(f"{new} =") else self._names
        # A gradient through an op that writes in place is an error.
        if self.trains and (template in OP_WRITES or rng.random() < 0.2):
            line = f"with torch.no_grad(): {line}"
        if (tried := self._tried([*self._lines, line], names)) is not None:
            self._lines, self._names, self._values = [*self._lines, line], names, tried

    def _tried(self, lines, names):
        """At each size, the values by name."""
        try:
            results = [observe(function_of(self._source(lines, names)), args, {})["result"] for args in self.arguments]
        except (RuntimeError, IndexError):
            return None
        is_usable = all(y.numel() and y.isfinite().all() for result in results for y in result)
        return [dict(zip(names, result)) for result in results] if is_usable else None

    def _source(self, lines, returned):
        body = "\n".join(lines)
        if self.is_layered:
            # Each layer reads all that the one before has made.
            made = [line.partition(" = ")[0].split()[-1] for line in lines if " = " in line and "] = " not in line]
            body += f"\nw = ((w + {' + '.join(f'{name}.mean()' for name in made)}).tanh() @ w.cos() / 8).sin()"
            body = f"for _ in range({LAYERS}):\n{textwrap.indent(body, '    ')}"
        results = ", ".join([*returned, *["w"] * self.is_layered])
        return f"def program(x, y, w):\n{textwrap.indent(body, '    ')}\n    return ({results},)"


def partly_overlap(a, b):
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return shared and Layout.of(a) != Layout.of(b) and Layout.of(a).may_overlap(Layout.of(b))


def function_of(text):
    namespace = {"torch": torch, **OPS}
    exec(text, namespace)
    return namespace["program"]


@pytest.mark.nvfuser
@pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")
@pytest.mark.parametrize("number", range(COUNT))
@pytest.mark.mostly_slow
def test_a_random_program_gives_eagers_results(number, monkeypatch):
    monkeypatch.setattr(layers, "_WORTH_CUTTING", 12)
    rng = random.Random(f"{SEED} {number}")
    for module in (components, programs, staging) if rng.random() < 0.3 else ():
        monkeypatch.setattr(module, "LARGE", 1)
    backward = rng.choice(["original", "fused"])
    for name, op in OPS.items():
        thunder_ext.register(op, reference=REFERENCES.get(name), backward=backward)
    program = Program(rng)
    print(program.text, backward, [[(x.stride(), x.requires_grad) for x in args] for args in program.arguments])
    fn = function_of(program.text)
    runner = compiled(fn, dynamic=True) if len(program.sizes) > 1 else rng.choice([compiled, jit])(fn)
    for args in program.arguments:
        assert_like_eager(runner, fn, *args)
