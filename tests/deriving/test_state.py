"""A derived op runs no Python. Whatever its launcher reads from outside is guarded, or else the launcher runs."""

import collections
import contextvars
import dataclasses
import enum
import functools
import os
import sys
import threading
import types
from os import getenv

import numpy as np
import pytest
import torch
import triton

from tests.deriving import launchers
from tests.deriving.launchers import gate
from tests.deriving.oracle import real_kernels
from tests.deriving.test_fusing import as_op, only_call
from tests.support import assert_like_eager, compiled, jit, randn
from thunder_ext import Plugin, UnsupportedCallError, derive, explain
from thunder_ext.deriving.snapshots import Snapshot

pytestmark = pytest.mark.nvfuser


class Config:
    shared = 1.0

    def __init__(self):
        self.scale, self.steps, self.table = 1.0, 0, {}

    @property
    def doubled(self):
        return self.scale * 2

    @classmethod
    def of_all(cls):
        return cls.shared

    def read(self):
        return self.scale

    def __getitem__(self, key):
        return getattr(self, key)

    def __call__(self, x):
        return gate(x, x, self.scale)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float


class Mode(enum.Enum):
    LOW, HIGH = 1.0, 3.0


class Counter:
    def __init__(self):
        self.calls = 0

    def count(self):
        self.calls += 1
        return float(self.calls)


CONFIG, SLOTTED, MODE, LAYER = Config(), Slotted(1.0), Mode.LOW, torch.nn.Identity()
NESTED, BY_NAME, MIXED = types.SimpleNamespace(inner=CONFIG), {"a": CONFIG}, {"log": print}
SET, QUEUE, ARRAY, LOCAL, VARIABLE = (
    set(),
    collections.deque([1.0]),
    np.ones(1),
    threading.local(),
    contextvars.ContextVar("v"),
)
CHOICES = {1.0: lambda: 1.0, 3.0: lambda: 3.0}
CHOSEN, SCALE, LOOK_UP, BOUND = CHOICES[1.0], 1.0, MIXED.get, functools.partial(Config.read, CONFIG)
LAZY, THIS_MODULE = types.ModuleType("lazy"), sys.modules[__name__]
LAZY.__getattr__ = lambda name: CONFIG[name]
WITH_HEURISTICS = triton.heuristics({"scale": lambda args: CONFIG.scale})(launchers.gate_kernel)


@functools.cache
def cached_config():
    return Config()


@functools.lru_cache(8)
def cached_dict(key):
    return {}


def set_everything(scale, monkeypatch):
    CONFIG.scale = Config.shared = SLOTTED.scale = LAYER.scale = LOCAL.scale = cached_config().scale = scale
    cached_dict(1)["scale"] = MIXED["scale"] = QUEUE[0] = ARRAY[0] = by_default.scale = scale
    SET.clear()
    SET.add(scale)
    VARIABLE.set(scale)
    monkeypatch.setenv("GATE_SCALE", str(scale))
    globals().update(MODE=Mode(scale), CHOSEN=CHOICES[scale], SCALE=scale)


def by_another_name():
    config = CONFIG
    return config.scale


def by_default(config=CONFIG):
    return config.scale


def by_importing():
    from tests.deriving.test_state import SCALE

    return SCALE


def by_importing_os():
    import os

    return float(os.environ["GATE_SCALE"])


def with_heuristics(x):
    WITH_HEURISTICS[(triton.cdiv(x.numel(), 64),)](x, x, y := torch.empty_like(x), x.numel(), BLOCK=64)
    return y


def scaled_by(read):
    return lambda x: gate(x, x, read())


GUARDED = {
    "attribute": lambda: NESTED.inner.scale,
    "property": lambda: CONFIG.doubled,
    "method": lambda: CONFIG.read(),
    "class method": lambda: Config.of_all(),
    "item": lambda: CONFIG["scale"],
    "object in a dict": lambda: BY_NAME["a"].scale,
    "mixed dict": lambda: MIXED["scale"],
    "bound method": lambda: LOOK_UP("scale"),
    "partial": lambda: BOUND(),
    "set": lambda: max(SET),
    "deque": lambda: QUEUE[0],
    "returned object": lambda: (lambda: CONFIG)().scale,
    "getattr": lambda: getattr(CONFIG, "SCALE".lower()),
    "another name": by_another_name,
    "default": by_default,
    "attribute of a function": lambda: by_default.scale,
    "attribute of a layer": lambda: LAYER.scale,
    "attribute of a module": lambda: THIS_MODULE.SCALE,
    "import": by_importing,
    "cached object": lambda: cached_config().scale,
    "cached dict": lambda: cached_dict(1)["scale"],
    "slot": lambda: SLOTTED.scale,
    "enum": lambda: MODE.value,
    "function": lambda: CHOSEN(),
    "environ": lambda: float(os.environ["GATE_SCALE"]),
    "environ.get": lambda: float(os.environ.get("GATE_SCALE", "0")),
    "os.getenv": lambda: float(os.getenv("GATE_SCALE")),
    "getenv": lambda: float(getenv("GATE_SCALE")),
}
UNGUARDED = {
    "computed variable": lambda: float(os.environ["gate_scale".upper()]),
    "whole environment": lambda: float(dict(os.environ)["GATE_SCALE"]),
    "import os": by_importing_os,
    "thread-local": lambda: LOCAL.scale,
    "context variable": lambda: VARIABLE.get(),
    "array": lambda: float(ARRAY[0]),
    "lazy module": lambda: LAZY.scale,
    "whole module": lambda: vars(THIS_MODULE)["SCALE"],
    "sys.modules": lambda: sys.modules[__name__].SCALE,
    "globals": lambda: globals()["SCALE"],
}
LAUNCHERS = {name: scaled_by(read) for name, read in (GUARDED | UNGUARDED).items()}
LAUNCHERS |= {"callable object": lambda x: CONFIG(x), "heuristics": with_heuristics}


@pytest.fixture(autouse=True)
def kernels():
    with real_kernels():
        yield


def as_function(launcher):
    class Launching(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return launcher(x)

        @staticmethod
        def backward(ctx, dy):
            return launcher(dy)

    return Launching.apply


def model_with(op):
    return lambda x: op(x + 1).sin()


@pytest.mark.parametrize("name", LAUNCHERS)
@pytest.mark.mostly_slow
def test_a_change_is_followed(name, monkeypatch):
    fn = compiled(model := model_with(as_op(LAUNCHERS[name])))
    for scale in (1.0, 3.0, 1.0):
        set_everything(scale, monkeypatch)
        assert_like_eager(fn, model, randn(5, 7))
        call = only_call(fn)
        assert call.fused == (name not in UNGUARDED), call.reason
        assert call.fused or "cannot be guarded" in call.reason


@pytest.mark.parametrize("name", ["method", "environ", "array"])
def test_a_function_follows_it_too(name, monkeypatch):
    fn = compiled(model := model_with(as_function(LAUNCHERS[name])))
    for scale in (1.0, 3.0, 1.0):
        set_everything(scale, monkeypatch)
        assert_like_eager(fn, model, randn(5, 7, grad=True))
        if name in GUARDED:
            assert only_call(fn).fused and only_call(fn).backward == "fused"


@pytest.mark.parametrize("size", [None, 4])
def test_a_cache_that_is_cleared_is_followed(size):
    config = Config()
    read = functools.lru_cache(size)(lambda: config.scale)
    fn = compiled(model := model_with(as_op(scaled_by(read))))
    for change in (lambda: None, lambda: vars(config).update(scale=3.0), read.cache_clear):
        change()
        assert_like_eager(fn, model, randn(5, 7))
        assert only_call(fn).fused


def raising_at_first(config):
    @functools.cache
    def read():
        if config.scale == 1.0:
            raise LookupError
        return config.scale

    def caught():
        try:
            return read()
        except LookupError:
            return 1.0

    return caught


def with_a_new_key(config):
    read = functools.cache(lambda key: config.scale)
    return lambda: read(lambda: None)


def with_a_function_as_the_result(config):
    reader = functools.cache(lambda: lambda: config.scale)
    return lambda: reader()()


def clearing_it(config):
    read = functools.cache(lambda: config.scale)
    return lambda: read.cache_clear() or read()


def around_it(config):
    read = functools.cache(lambda: config.scale)
    return lambda: (lambda function: function.__wrapped__())(read)


def evicting(config):
    read = functools.lru_cache(1)(lambda key: config.scale)
    return lambda: read(0) * read(1)


def beside_it(config):
    read = lambda: config.scale
    cached = functools.cache(read)
    return lambda: cached() * read()


def inside_another_cache(config):
    outer = functools.cache(lambda key, inner=with_a_new_key(config): inner())  # noqa: B008
    return lambda: outer(lambda: None)


@pytest.mark.parametrize(
    "make",
    [
        raising_at_first,
        with_a_new_key,
        with_a_function_as_the_result,
        clearing_it,
        around_it,
        evicting,
        beside_it,
        inside_another_cache,
    ],
)
def test_cached_code_that_runs_again_is_followed(make):
    config = Config()
    fn = compiled(model := model_with(as_op(scaled_by(make(config)))))
    for config.scale in (1.0, 3.0):
        assert_like_eager(fn, model, randn(5, 7))
        assert only_call(fn).fused


def test_a_cache_by_a_size_that_varies_is_named():
    read = functools.cache(lambda rows: rows / 4)

    class Sized(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return gate(x, x, read(x.shape[0]))

    fn = compiled(model := model_with(Sized.apply))
    for rows in (5, 6):
        assert_like_eager(fn, model, randn(rows, 7))
    assert any("looks up a size that varies" in (call.reason or "") for call in explain(fn).calls)


def test_what_only_cached_code_reads_may_change():
    config = Config()
    read = functools.cache(lambda: config.scale)
    fn = compiled(model := model_with(as_op(scaled_by(read))))
    for step in range(12):
        config.scale = step + 0.5
        assert_like_eager(fn, model, randn(5, 7))
    assert only_call(fn).fused


def test_a_cache_that_is_filled_with_the_same_results_for_other_keys_is_followed():
    scales = [1.0, 3.0]
    read = functools.cache(lambda key: scales[key])
    fn = compiled(model := model_with(as_op(scaled_by(lambda: read(0) + 2 * read(1)))))
    for _ in range(2):
        assert_like_eager(fn, model, randn(5, 7))
        assert only_call(fn).fused
        scales.reverse()
        read.cache_clear()


@pytest.mark.parametrize("front", ["backend", "jit"])
@pytest.mark.parametrize("way", ["argument", "method", "attribute of a layer"])
@pytest.mark.mostly_slow
def test_state_that_the_caller_hands_over(front, way):
    class Taking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, source):
            return gate(x, x, source() if way == "method" else source.scale)

        @staticmethod
        def backward(ctx, dy):
            return dy, None

    owner = torch.nn.Identity() if way == "attribute of a layer" else Config()
    model = model_with(lambda x: Taking.apply(x, owner.read if way == "method" else owner))
    fn = compiled(model) if front == "backend" else jit(model, executors=Plugin().executors())
    for owner.scale in (1.0, 3.0, 1.0):
        assert_like_eager(fn, model, randn(5, 7))


def test_derive_follows_it_too(monkeypatch):
    reference, x = derive(launcher := LAUNCHERS["property"]), randn(5)
    for scale in (1.0, 3.0):
        set_everything(scale, monkeypatch)
        torch.testing.assert_close(reference(x), launcher(x))


@pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning")
def test_state_that_keeps_changing_costs_only_its_op():
    config = Config()
    fn = compiled(model := model_with(as_op(lambda x: gate(x, x, config.read()))))
    for step in range(12):
        config.scale = step + 0.5
        assert_like_eager(fn, model, randn(5, 7))
    assert "keeps changing" in only_call(fn).reason
    torch.compiler.reset()
    assert_like_eager(again := compiled(model), model, randn(5, 7))
    assert only_call(again).fused


def test_an_attribute_that_is_not_read_may_change():
    config = Config()
    fn = compiled(model := model_with(as_op(lambda x: gate(x, x, config.scale))))
    for config.steps in range(12):
        assert_like_eager(fn, model, randn(5, 7))
    assert only_call(fn).fused


def test_a_method_that_counts_runs_once_for_each_call():
    counter, x = Counter(), randn(5, 7)
    fn = compiled(model_with(as_op(lambda x: gate(x, x, counter.count()))))
    for calls in range(1, 8):
        torch.testing.assert_close(fn(x), gate(x + 1, x + 1, float(calls)).sin())
        assert counter.calls == calls


def keeping_in_an_attribute(config, x):
    config.table["last"] = x


def keeping_in_an_argument(config, x):
    (lambda where: where.update(last=len(x)))(config.table)


@pytest.mark.parametrize("keep", [keeping_in_an_attribute, keeping_in_an_argument])
def test_a_launcher_that_keeps_something_by_another_name_runs(keep):
    config = Config()
    fn = compiled(model_with(as_op(lambda x: keep(config, x) or gate(x, x))))
    for _ in range(3):
        config.table.clear()
        fn(randn(5, 7))
        assert type(config.table["last"]) in (torch.Tensor, int) and not only_call(fn).fused


def reading_in_backward(config):
    class Reading(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return gate(x, x)

        @staticmethod
        def backward(ctx, dy):
            return gate(dy, dy, config.read())

    return model_with(Reading.apply)


def gradient(run, x, config, **changes):
    config.scale = 1.0
    y = run(x).sum()
    vars(config).update(changes)
    return torch.autograd.grad(y, x)


def test_a_change_before_the_backward_raises_once():
    fn, x = compiled(model := reading_in_backward(config := Config())), randn(5, 7, grad=True)
    torch.testing.assert_close(gradient(fn, x, config), gradient(model, x, config))
    assert only_call(fn).backward == "fused"
    with pytest.raises(UnsupportedCallError, match="Reading was derived .* changed since the forward. Run the forward"):
        gradient(fn, x, config, scale=3.0)
    torch.testing.assert_close(gradient(fn, x, config, scale=3.0), gradient(model, x, config, scale=3.0))


def caching_in_backward(config, size):
    read = functools.lru_cache(size)(lambda: config.scale)
    return read, reading_in_backward(types.SimpleNamespace(read=read))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("backward_follows", [False, True])
def test_a_cache_that_deriving_has_filled_too_early_raises_once(size, backward_follows):
    config, x = Config(), randn(5, 7, grad=True)
    (read, ours), (_, model) = caching_in_backward(config, size), caching_in_backward(config, size)
    y = (fn := compiled(ours))(x)
    config.scale = 3.0
    with pytest.raises(UnsupportedCallError, match=r"Reading has filled the cache of .*cache_clear\(\)"):
        torch.autograd.grad((y if backward_follows else fn(x)).sum(), x)
    read.cache_clear()
    for config.scale in (3.0, 5.0):
        assert_like_eager(fn, model, x)
        assert only_call(fn).backward == "fused"


def test_every_cache_that_was_filled_too_early_is_named():
    config, x = Config(), randn(5, 7, grad=True)

    @functools.cache
    def inner():
        return config.scale

    @functools.cache
    def outer():
        return inner()

    fn = compiled(model := reading_in_backward(types.SimpleNamespace(read=outer)))
    with pytest.raises(UnsupportedCallError, match=r"`outer.cache_clear\(\)` and `inner.cache_clear\(\)`"):
        gradient(fn, x, config, scale=3.0)
    outer.cache_clear()
    inner.cache_clear()
    assert_like_eager(fn, model, x)
    assert only_call(fn).backward == "fused"


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("first", ["evaluated", "cleared", "trained"])
def test_a_cache_that_only_the_backward_reads_may_follow_a_change(size, first):
    config, x = Config(), randn(5, 7, grad=True)
    (read, ours), (_, model) = caching_in_backward(config, size), caching_in_backward(config, size)
    fn = compiled(ours)
    if first == "trained":
        assert_like_eager(fn, model, x)
    with torch.set_grad_enabled(first != "evaluated"):
        fn(x)
    config.scale = 3.0
    if first == "cleared":
        read.cache_clear()
    for _ in range(2):
        assert_like_eager(fn, model, x)
        assert only_call(fn).backward == "fused"


def test_a_change_that_the_backward_does_not_follow_is_no_error():
    fn, x = compiled(model := reading_in_backward(config := Config())), randn(5, 7, grad=True)
    for step in range(3):
        torch.testing.assert_close(gradient(fn, x, config, steps=step), gradient(model, x, config))


@pytest.mark.parametrize(
    "change",
    [
        lambda state: state["a"].append(state["b"].pop(0)),
        lambda state: state["b"].__setitem__(0, True),
        lambda state: state["c"][0].add(2),
        lambda state: state.update(d=state.pop("c")),
    ],
)
def test_a_change_deep_inside_plain_containers_shows(change):
    state, snapshot = {"a": [0], "b": [1], "c": ({1},)}, Snapshot()
    snapshot.note("state", lambda: state)
    state["a"] = [0]
    assert snapshot.holds()
    snapshot.note("state", lambda: state)
    change(state)
    assert not snapshot.holds()
