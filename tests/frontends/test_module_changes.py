"""A module whose parts are replaced after it was jitted."""

import copy

import pytest
import thunder
import torch
from torch import nn

import thunder_ext
from tests.support import DEVICE, define, jit, randn
from thunder_ext.testing import assert_fused

pytestmark = pytest.mark.nvfuser
SINE = define("(Tensor x) -> Tensor", torch.sin)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = (nn.Linear(4, 4, device=DEVICE) for _ in range(3))
        self.tied.weight = self.first.weight
        self.rest, self.activate = nn.Sequential(nn.ReLU()), torch.relu
        self.register_buffer("shift", randn(4))

    def forward(self, x):
        return self.rest(self.activate(self.tied(self.second(SINE(self.first(x) + self.shift))) + 1))


@pytest.fixture(autouse=True)
def _registered(isolated_registrations):
    thunder_ext.register(SINE, reference=lambda x: x.sin(), backward="fused")


# Each change, and whether the old trace still serves.
CHANGES = {
    "a buffer": (lambda m: setattr(m, "shift", randn(4)), True),
    "a parameter": (lambda m: setattr(m.second, "weight", nn.Parameter(randn(4, 4))), True),
    "assigned weights": (lambda m: m.load_state_dict(Model().state_dict(), assign=True), False),
    "tying": (lambda m: setattr(m.second, "weight", m.first.weight), False),
    "untying": (lambda m: setattr(m.tied, "weight", nn.Parameter(randn(4, 4))), False),
    "no bias": (lambda m: setattr(m.second, "bias", None), False),
    "a submodule": (lambda m: setattr(m, "second", nn.Linear(4, 4, device=DEVICE)), True),
    "one more layer": (lambda m: m.rest.append(nn.Tanh()), False),
    "a hook": (lambda m: m.second.register_forward_hook(lambda module, args, result: result * 2), False),
    "a function": (lambda m: setattr(m, "activate", torch.tanh), False),
    "a forward": (lambda m: setattr(m.rest[0], "forward", lambda x: x * 5), False),
    "a class": (lambda m: setattr(m.rest[0], "__class__", nn.Tanh), False),
    "a cast": (lambda m: m.double(), False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.mostly_slow
def test_the_next_call_follows_the_module(change):
    model, (apply, keeps_trace) = Model(), CHANGES[change]
    jitted, x = jit(model), randn(3, 4)
    before = jitted(x)
    apply(model)
    x = x.to(model.shift.dtype)
    with torch.no_grad():
        expected = model(x)
    assert not torch.equal(before, expected) or before.dtype != expected.dtype
    for _ in range(2):
        torch.testing.assert_close(got := jitted(x), expected)
    assert_fused(jitted, SINE)
    got.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert thunder.cache_misses(jitted) == (1 if keeps_trace else 2)


def test_a_cast_before_the_first_call_under_thunder_compile():
    model = Model()
    compiled, x = thunder.compile(model, plugins=[thunder_ext.Plugin()]).double(), randn(3, 4, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x))
        model.shift = model.shift + 1
        torch.testing.assert_close(compiled(x), model(x))


def test_weights_are_followed_that_are_assigned_to_either_module_before_the_first_call():
    model, x = Model(), randn(3, 4)
    jitted, other = jit(model), copy.deepcopy(model)
    other.second.bias, other.shift = nn.Parameter(randn(4)), randn(4)
    jitted.load_state_dict({"second.bias": other.second.bias}, strict=False, assign=True)
    model.shift = other.shift
    torch.testing.assert_close(jitted(x), other(x))
    assert_fused(jitted, SINE)


@pytest.mark.parametrize("kind", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_that_is_added_later_runs(kind):
    jitted, x, seen = jit(model := Model()), randn(3, 4), []
    jitted(x)
    getattr(model.second, kind)(lambda *args: seen.append(args[-1][0].shape))
    jitted(x).sum().backward()
    assert seen == [(3, 4)]
    assert_fused(jitted, SINE)


@pytest.mark.parametrize("is_first_call", [False, True])
def test_an_attribute_that_is_set_on_the_jitted_module_reaches_the_model(is_first_call):
    jitted, x = jit(model := Model()), randn(3, 4)
    if not is_first_call:
        jitted(x)
    jitted.activate = torch.tanh
    torch.testing.assert_close(jitted(x), model(x))
    assert model.activate is torch.tanh


def test_a_graph_break_that_thunder_fails_on_comes_before_the_first_op():
    jitted, x, seen = jit(model := Model()), randn(3, 4, grad=True), []
    model.first.register_full_backward_hook(lambda *args: seen.append(1))
    jitted(x).sum().backward()
    assert seen == [1]
    assert_fused(jitted, SINE)
