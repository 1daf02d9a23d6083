"""The programs that the report's tests explain."""

import inspect

import torch
from torch import nn

import thunder_ext
from tests.support import define

double = define("(Tensor x) -> Tensor", lambda x: x * 2, backward=lambda ctx, grad: grad * 2)
negate = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
DOUBLE, NEGATE = double.name(), negate.name()


def register(**options):
    """`double` fuses, and `negate` does not."""
    thunder_ext.register(double, reference=lambda x: x * 2, **options)
    thunder_ext.register(negate)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.proj = nn.Linear(width, width, bias=False)

    def forward(self, h, gate):
        update = self.proj(h)
        update = double(update * gate)
        update = negate(update.tanh())
        return h + update


class Net(nn.Module):
    def __init__(self, depth=2, width=8):
        super().__init__()
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.idle = nn.Parameter(torch.ones(width))
        self.register_buffer("offset", torch.ones(width))

    def forward(self, tokens, extras, spare, scale=0.5):
        tokens.cos()
        for layer in self.layers:
            tokens = layer(tokens, extras["gate"])
        return tokens * scale + self.offset


def arguments(device="cpu", rows=4):
    return torch.randn(rows, 8, device=device), {"gate": torch.randn(8, device=device)}, torch.randn(3, device=device)


def source(fn, text):
    """The "file:line" of the line of `fn` that holds `text`."""
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (offset for offset, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(fn)}:{first + offset}"


def expected_ops(depth=2):
    """The name, module and source of each op of a Net."""
    layers = [
        row
        for module in (f"layers.{index}" for index in range(depth))
        for row in (
            ("linear", f"{module}.proj", source(Layer.forward, "self.proj")),
            ("mul", module, source(Layer.forward, "double")),
            (DOUBLE, module, source(Layer.forward, "double")),
            ("tanh", module, source(Layer.forward, "negate")),
            (NEGATE, module, source(Layer.forward, "negate")),
            ("add", module, source(Layer.forward, "return")),
        )
    ]
    last = source(Net.forward, "return")
    return [("cos", None, source(Net.forward, "cos")), *layers, ("mul", None, last), ("add", None, last)]
