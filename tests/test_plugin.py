"""What `Plugin` does for a function, whether or not that calls a custom op."""

import pytest
import thunder
import torch

from tests.support import assert_like_eager, jit, randn, regions
from thunder_ext import Plugin
from thunder_ext.regions.region import region_of

pytestmark = pytest.mark.nvfuser


def under_plugin(fn, **settings):
    return jit(fn, executors=Plugin(**settings).executors())


def test_settings_reach_the_executor():
    names = ("strict", "tune", "fast_math")
    assert [getattr(Plugin().executors()[0], name) for name in names] == [False] * 3
    for name in names:
        executor = Plugin(**{name: True}).executors()[0]
        assert [other for other in names if getattr(executor, other)] == [name]


@pytest.mark.parametrize("grad", [False, True])
def test_regions_of_built_in_ops_are_ours(grad):
    def fn(x, *, scale):
        return (x * scale).sin()

    jitted = under_plugin(fn)
    for rows in (4, 6):
        assert_like_eager(jitted, fn, randn(rows, 8, grad=grad), scale=2.0)
        assert sum(region_of(line) is not None for line in thunder.last_traces(jitted)[-1].bound_symbols) == 1


def test_a_function_with_no_tensor_or_argument_runs():
    assert under_plugin(lambda: 3)() == 3


def test_a_read_stays_before_a_built_in_write():
    def fn(r, x):
        earlier = r.sin()
        r.add_(x)
        return earlier * r

    jitted = under_plugin(fn)
    assert_like_eager(jitted, fn, randn(8, 8), randn(8, 8))
    assert regions(jitted)


def test_a_built_in_write_to_a_strided_view_leaves_the_rest():
    def fn(view):
        view.copy_(view * (view * view).mean(-1, keepdim=True).rsqrt())
        return view.sum()

    jitted = under_plugin(fn)
    assert_like_eager(jitted, fn, randn(64, 96)[:, 32:64])
    assert regions(jitted)
    # Simulation would write a strided destination rightly, so look at who does the write.
    fused = [sub for line in thunder.last_traces(jitted)[-1].bound_symbols for sub in line.subsymbols]
    assert all(sub.sym is not thunder.core.prims.copy_ for sub in fused)


def test_arguments_in_one_storage_stay_apart():
    base = torch.tensor([1.0, 10.0])
    under_plugin(lambda x, y: x.add_(y))(base[:1], base[1:])
    assert base.tolist() == [11.0, 10.0]
