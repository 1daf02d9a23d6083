"""The quicker checks of a function's inputs notice all that Thunder's own do."""

import collections
import contextlib
import gc
import math
import weakref

import pytest
import thunder
import torch
from thunder.transforms.prune_prologue_checks import PrunePrologueChecks

from tests.support import randn, top_level
from thunder_ext import Plugin
from thunder_ext.upstream import lookup


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.by = torch.nn.Parameter(randn(4).cpu(), requires_grad=False), 2

    def forward(self, x):
        return x * self.gain * self.by + self.training


def under_plugin(fn, **options):
    return thunder.jit(fn, executors=Plugin().executors(), **options)


def checks(jitted):
    return top_level(thunder.last_prologue_traces(jitted)[-1])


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
def test_a_change_to_the_very_same_objects_is_traced_anew(change):
    model, x = Scale(), torch.randn(3, 4)
    jitted = under_plugin(model)
    for _ in range(3):
        jitted(x)
    assert {"check_tensors", "check_numbers"} <= set(checks(jitted))
    assert "check_tensor_metadata" not in checks(jitted)
    CHANGES[change](model, x)
    got, expected = jitted(x), model(x)
    torch.testing.assert_close(got, expected)
    assert (got.requires_grad, thunder.cache_misses(jitted)) == (expected.requires_grad, 2)


def test_another_device_is_traced_anew():
    jitted = under_plugin(lambda x: x + torch.ones(2, device=x.device))
    assert [jitted(torch.ones(2, device=device)).device.type for device in ("cpu", "meta")] == ["cpu", "meta"]


def test_what_thunder_lets_pass_still_passes():
    jitted, x = under_plugin(lambda x, y, by: x + y * by), torch.randn(4, 4)
    for args in [(x, x.sin()), (x.t(), x.cos()), (torch.nn.Parameter(x, False), x.cos()), (x, x.sin())]:
        assert jitted(*args, math.nan + 0).isnan().all()
    assert thunder.cache_misses(jitted) == 1


def test_a_later_transform_finds_thunders_own_lines():
    jitted = under_plugin(Scale(), transforms=[PrunePrologueChecks()])
    jitted(torch.randn(3, 4))
    assert checks(jitted).count("check_tensor_metadata") == 1


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = Scale(), Scale(), Scale()
        self.tied.gain = self.first.gain
        self.register_buffer("low", torch.randn(4))
        self.register_buffer("high", torch.randn(4))

    def forward(self, x):
        return self.tied(self.second(self.first(x) + self.low)) - self.high


def test_a_modules_parts_are_fetched_together_and_anew_on_each_call():
    jitted, x = under_plugin(model := Pair()), torch.randn(3, 4)
    jitted(x)
    assert {"get_parameters", "get_buffers", "get_submodules"} <= set(checks(jitted))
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
    "plain": (contextlib.nullcontext, True),
    "no_grad": (torch.no_grad, True),
    "inference_mode": (torch.inference_mode, True),
    "default dtype": (lambda: default_dtype(torch.float64), True),
    "default device": (lambda: torch.device("meta"), True),
    "autocast": (lambda: torch.autocast("cpu"), False),
    "no_sync": (thunder.distributed.skip_data_parallel_grad_sync, False),
}
Point = collections.namedtuple("Point", "x y")
ARGUMENTS = {
    "apart": (lambda x, y: (x, [y, {"by": 2.0}], None, "mean"), True),
    "a parameter twice": (lambda x, y: (p := torch.nn.Parameter(x), p, x), True),
    "twice": (lambda x, y: (x, x), False),
    "a view in a dict in a list": (lambda x, y: (x, [y, {"view": x[1:]}]), False),
    "empty": (lambda x, y: (torch.empty(0), torch.empty(0)), False),
    "in a named tuple": (lambda x, y: (Point(x, x),), False),
    "sparse": (lambda x, y: (x.to_sparse(), y), False),
}


@pytest.mark.parametrize("arguments", ARGUMENTS)
@pytest.mark.parametrize("state", STATES)
def test_the_quick_lookup_finds_the_state_that_thunder_finds_or_leaves_the_call_to_it(state, arguments):
    (context, state_is_plain), (make, arguments_are_plain) = STATES[state], ARGUMENTS[arguments]
    args, jitted, thunders = make(torch.randn(4), torch.randn(4)), thunder.jit(torch.sin), {}
    with context():
        thunder.compile_data(jitted).populate_cache_info(thunders, *args)
        assert lookup.plain_state(args) == (thunders if state_is_plain and arguments_are_plain else None)


def test_calls_in_changing_states_each_find_their_own_trace(monkeypatch):
    def fn(x, y, weight):
        y.add_(1)
        return x @ weight, torch.ones(2)

    def calls(fn):
        for state in ("plain", "no_grad", "default dtype", "autocast"):
            for shared in (False, True):
                x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
                with STATES[state][0]():
                    y, ones = fn(x, y=x if shared else x.clone(), weight=weight)
                    yield y.tolist(), y.dtype, ones.dtype, torch.is_grad_enabled()

    jitted, quick, first_fit = under_plugin(fn), [], lookup._first_fit
    assert [*calls(jitted)] == [*calls(fn)]
    monkeypatch.setattr(lookup, "_first_fit", lambda *args: quick.append(first_fit(*args)) or quick[-1])
    assert [*calls(jitted)] == [*calls(fn)]
    assert (thunder.cache_misses(jitted), thunder.cache_hits(jitted), sum(map(bool, quick))) == (8, 8, 3)


def test_thunders_tools_show_the_trace_that_the_quick_lookup_found():
    jitted, shown = under_plugin(lambda x: x.sin()), []
    for size in (2, 3, 2):
        jitted(torch.ones(size))
        shown.append((thunder.last_traces(jitted), thunder.last_prologue_traces(jitted)))
    assert shown[0] == shown[2] != shown[1]


def test_the_quick_lookup_keeps_no_argument_and_no_module_alive():
    jitted, x = under_plugin(model := Scale()), torch.randn(3, 4)
    jitted(torch.randn(3, 4)), jitted(x)
    argument, module = weakref.ref(x), weakref.ref(model)
    del x
    assert argument() is None
    del jitted, model
    gc.collect()
    assert module() is None
