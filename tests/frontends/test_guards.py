"""A jitted function notices each change to its inputs and to torch's modes."""

import contextlib
import gc
import weakref

import pytest
import thunder
import torch

from tests.support import compiled, define, randn
from thunder_ext import Plugin, explain, register


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.by = torch.nn.Parameter(randn(4).cpu(), requires_grad=False), 2

    def forward(self, x):
        return x * self.gain * self.by + self.training


def under_plugin(fn, **options):
    return thunder.jit(fn, executors=Plugin().executors(), **options)


CHANGES = {
    "shape": lambda model, x: x.resize_(2, 4),
    "dtype": lambda model, x: setattr(x, "data", x.double()),
    "requires_grad": lambda model, x: x.requires_grad_(),
    "a parameter's shape": lambda model, x: setattr(model.gain, "data", torch.ones(3, 1)),
    "a parameter's dtype": lambda model, x: model.double(),
    "a parameter's requires_grad": lambda model, x: model.requires_grad_(),
    "a number": lambda model, x: setattr(model, "by", 3),
    "a number's type": lambda model, x: setattr(model, "by", 2.0),
    "training": lambda model, x: model.eval(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.mostly_slow
def test_a_change_to_the_very_same_objects_is_traced_anew(change):
    model, x = Scale(), torch.randn(3, 4)
    jitted = under_plugin(model)
    for _ in range(3):
        jitted(x)
    CHANGES[change](model, x)
    got, expected = jitted(x), model(x)
    torch.testing.assert_close(got, expected)
    assert (got.requires_grad, thunder.cache_misses(jitted)) == (expected.requires_grad, 2)


def test_another_device_is_traced_anew():
    jitted = under_plugin(lambda x: x + torch.ones(2, device=x.device))
    assert [jitted(torch.ones(2, device=device)).device.type for device in ("cpu", "meta")] == ["cpu", "meta"]


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = Scale(), Scale(), Scale()
        self.tied.gain = self.first.gain
        self.register_buffer("low", torch.randn(4))
        self.register_buffer("high", torch.randn(4))

    def forward(self, x):
        return self.tied(self.second(self.first(x) + self.low)) - self.high


def test_a_modules_parts_are_fetched_anew_on_each_call():
    jitted, x = under_plugin(model := Pair()), torch.randn(3, 4)
    jitted(x)
    model.high, model.second.gain = torch.randn(4), torch.nn.Parameter(torch.randn(4), False)
    torch.testing.assert_close(jitted(x), model(x))
    assert thunder.cache_misses(jitted) == 1
    model.second.eval()
    torch.testing.assert_close(jitted(x), model(x))
    model.low = model.high = torch.randn(4)
    torch.testing.assert_close(jitted(x), model(x))
    del model.low
    model.low = 3
    torch.testing.assert_close(jitted(x), model(x))


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "default dtype": lambda: default_dtype(torch.float64),
    "autocast": lambda: torch.autocast("cpu"),
}


def test_calls_in_changing_states_each_find_their_own_trace():
    def fn(x, y, weight):
        y.add_(1)
        return x @ weight, torch.ones(2)

    def calls(fn):
        for state in STATES:
            for shared in (False, True):
                x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
                with STATES[state]():
                    y, ones = fn(x, y=x if shared else x.clone(), weight=weight)
                    yield y.tolist(), y.dtype, ones.dtype, torch.is_grad_enabled()

    jitted = under_plugin(fn)
    for _ in range(2):
        assert [*calls(jitted)] == [*calls(fn)]
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted)) == (8, 8)


def test_thunders_tools_show_the_trace_of_the_last_call():
    jitted, shown = under_plugin(lambda x: x.sin()), []
    for dtype in (torch.float32, torch.float64, torch.float32):
        jitted(torch.ones(2, dtype=dtype))
        shown.append(thunder.last_traces(jitted))
    assert shown[0] == shown[2] != shown[1]


@pytest.mark.parametrize("front", [thunder.jit, under_plugin, compiled])
def test_nothing_of_the_first_call_stays_alive(front):
    op = define("(Tensor x) -> Tensor", torch.neg, backward=lambda ctx, grad: -grad)
    register(op, reference=lambda x: -x)
    runner, x = front(lambda x: op(x.sin())), randn(3, 4, grad=True)
    given = [weakref.ref(x), weakref.ref(runner(x))]
    del x
    gc.collect()
    assert [tensor() for tensor in given] == [None, None]
    assert len(explain(runner).calls) == 1


def test_a_jitted_function_keeps_no_argument_and_no_module_alive():
    jitted, x = under_plugin(model := Scale()), torch.randn(3, 4)
    jitted(torch.randn(3, 4)), jitted(x)
    argument, module = weakref.ref(x), weakref.ref(model)
    del x
    assert argument() is None
    del jitted, model
    gc.collect()
    assert module() is None
