"""The quicker checks of a function's inputs notice all that Thunder's own do."""

import math

import pytest
import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform
from thunder.transforms.prune_prologue_checks import PrunePrologueChecks

from tests.support import randn, top_level
from thunder_ext import Plugin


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


def test_a_cuda_graphs_key_is_the_one_that_thunder_makes():
    transform, x = CUDAGraphTransform(), torch.randn(4, 4)
    jitted = under_plugin(lambda x: x.sin().cos(), transforms=[transform])
    thunder.compile_data(jitted).get_computation_and_inputs(x)
    runner = transform.cuda_graph_runner
    (name,) = runner.python_callables
    assert runner.make_cache_key(name, x) is runner.make_cache_key(name, x + 1)
    for value in (x.t(), x, x[1:], x.half(), 3, 4, x):
        assert runner.make_cache_key(name, value) == type(runner).make_cache_key(runner, name, value)
