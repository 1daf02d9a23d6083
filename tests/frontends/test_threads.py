"""One jitted function on two threads in different modes. The op holds each call until the other is under way."""

import concurrent.futures
import contextlib
import threading

import pytest
import thunder
import torch
from thunder.transforms import autocast

import thunder_ext
from tests.support import define


def side_by_side(fn, contexts):
    def call(context):
        with context():
            y = fn(torch.ones(2, 2, requires_grad=True))
            return y.requires_grad, y.dtype, torch.is_grad_enabled()

    with concurrent.futures.ThreadPoolExecutor(len(contexts)) as pool:
        return [*pool.map(call, contexts)]


@pytest.mark.parametrize("other", [torch.no_grad, lambda: torch.autocast("cpu")], ids=["no_grad", "autocast"])
def test_each_thread_keeps_its_own_modes(other):
    both, meets = threading.Barrier(2, timeout=60), False
    op = define(
        "(Tensor x) -> Tensor", lambda x: (meets and both.wait(), -x)[1], fake=torch.neg, backward=lambda _, g: -g
    )
    fn = lambda x: op(x) @ x
    expected = side_by_side(fn, contexts := [contextlib.nullcontext, other])
    jitted = thunder.jit(fn, executors=thunder_ext.Plugin().executors())
    jitted(torch.ones(3, 3))
    meets = True
    assert [side_by_side(jitted, contexts) for _ in range(3)] == [expected] * 3
    assert thunder.cache_misses(jitted) == 3
    assert autocast.is_autocast_enabled()


def test_fault_a_call_takes_the_grad_mode_of_another_threads_call():
    """upstream/threads.py"""
    jitted, x = thunder.jit(torch.sin), torch.ones(2)
    jitted(x)
    cache = thunder.compile_stats(jitted).interpreter_cache
    (entry,) = cache

    def interrupted(*args):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(torch.no_grad()(jitted), x).result()
        return entry.computation_fn(*args)

    cache[0] = entry._replace(computation_fn=interrupted)
    with torch.enable_grad():
        jitted(x)
        assert not torch.is_grad_enabled()
