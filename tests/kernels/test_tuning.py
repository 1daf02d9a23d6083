"""Tuning's search, its judgement and its cache. What needs a GPU is in gpu/test_tuned.py."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import thunder_ext
from tests.support import ON_GPU, define, jit, randn
from thunder_ext.ir.graph import Graph
from thunder_ext.ir.program import Program, TensorInput
from thunder_ext.kernels import choices, tuning
from thunder_ext.kernels.choices import Choice
from thunder_ext.kernels.compiling import Plan
from thunder_ext.upstream.proxies import TensorSpec

KEY = {"gpu": "one", "programs": ["abc"]}
CHOICE = Choice([Plan(("fast_math",), (), (("batches", 2), ("hoist", 1))), Plan()], 70.0, 88.0)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_EXT_CACHE", str(tmp_path))


@pytest.mark.parametrize("choice", [CHOICE, Choice(None, 1.0, 2.0)])
def test_a_choice_comes_back_only_under_its_own_key(choice):
    choices.save(KEY, choice)
    assert choices.load(KEY) == choice
    assert choices.load({**KEY, "gpu": "another"}) is None


def test_format_1_opens():
    choices.save(KEY, Choice(None, 1.0, 2.0))
    (path,) = choices.directory().iterdir()
    assert path.name == "0b1a3ea383515235dc5ec32062c453e1703712cd619cc8dd0027ae3a12ba85a3.json"
    path.write_text(
        '{"format": 1, "key": {"gpu": "one", "programs": ["abc"]}, "us": 70.0, "stock_us": 88.0, "plans": ['
        '{"enable": ["fast_math"], "disable": [], "knobs": {"batches": 2, "hoist": 1}},'
        '{"enable": [], "disable": [], "knobs": null}]}'
    )
    assert choices.load(KEY) == CHOICE


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text[:40],
        lambda text: b"\xff\x00",
        lambda text: b"[]",
        lambda text: json.dumps({**json.loads(text), "format": 99}).encode(),
        lambda text: json.dumps({**json.loads(text), "plans": [{"knobs": [1]}]}).encode(),
        lambda text: text.replace(b'"batches": 2', b'"batches": Infinity'),
        lambda text: text.replace(b'"batches": 2', b'"batches": 2.5'),
        lambda text: text.replace(b'["fast_math"]', b'"fast_math"'),
        lambda text: text.replace(b"70.0", b"9" * 400),
        lambda text: b"[" * 200_000 + b"]" * 200_000,
    ],
)
def test_a_corrupt_file_is_no_choice_and_is_written_anew(spoil):
    choices.save(KEY, CHOICE)
    (path,) = choices.directory().iterdir()
    path.write_bytes(spoil(path.read_bytes()))
    assert choices.load(KEY) is None
    choices.save(KEY, CHOICE)
    assert choices.load(KEY) == CHOICE


def test_a_pipe_in_a_files_place_is_no_choice():
    choices.directory().mkdir()
    os.mkfifo(choices._path(KEY))
    assert choices.load(KEY) is None


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_a_files_mode_follows_the_umask(umask, mode):
    before = os.umask(umask)
    try:
        choices.save(KEY, CHOICE)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in choices.directory().iterdir()] == [mode]


@pytest.mark.nvfuser
def test_the_key_holds_what_decides_the_kernel_and_not_the_gpus_index(monkeypatch):
    gpu = SimpleNamespace(name="one", major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)

    def key(index=0, rows=4):
        device = torch.device("cuda", index)
        program = Program(None, Graph(), [TensorInput(TensorSpec((rows,), torch.float32, device), (1,), False), float])
        body = SimpleNamespace(device=device, ops=("norm",))
        return tuning._key(
            SimpleNamespace(programs=[program], body=body, stock_plan=lambda _: Plan(), may_schedule=bool)
        )

    choices.save(key(), CHOICE)
    assert choices.load(key(index=1)) == CHOICE
    assert choices.load(key(rows=5)) is None
    with monkeypatch.context() as patch:
        patch.setenv("NVFUSER_ENABLE", "fast_math")
        assert choices.load(key()) is None
    monkeypatch.setattr(choices, "own_source", lambda: "another")
    assert choices.load(key()) is None


def test_a_reader_among_writers_always_finds_a_whole_choice():
    written = [Choice(CHOICE.plans * count, 1.0, 2.0) for count in (1, 200, 7, 90)]
    choices.save(KEY, written[0])

    def work(choice):
        for _ in range(40):
            choices.save(KEY, choice)
            assert choices.load(KEY) in written

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, written))
    assert len([*choices.directory().iterdir()]) == 1


def test_a_folder_that_cannot_be_written_warns_and_the_choice_lasts_for_the_process(tmp_path):
    (tmp_path / "tuning").touch()
    with pytest.warns(UserWarning, match="THUNDER_EXT_CACHE"):
        choices.save(KEY, CHOICE)
    assert choices.load(KEY) == CHOICE


def test_descent_returns_to_the_first_knob_and_gets_past_failures():
    times = {(1, 1): math.inf, (2, 1): 9, (3, 1): 10, (1, 2): math.inf, (2, 2): 8, (3, 2): 5}
    best = tuning.descend({"a": 1, "b": 1}, {"a": (1, 2, 3), "b": (1, 2)}, lambda k: times[k["a"], k["b"]])
    assert best == {"a": 3, "b": 2}


def chosen(monkeypatch, time_of, fast_math=False):
    schedule = SimpleNamespace(choices=lambda: {"a": (1, 2)}, untried=lambda: None, start=lambda: {"a": 1})
    monkeypatch.setattr(tuning, "whole_schedule", lambda *args: schedule)
    builder = SimpleNamespace(
        programs=[SimpleNamespace(graph=SimpleNamespace(writes=[]))],
        examples=[0],
        fast_math=fast_math,
        may_schedule=lambda _: True,
    )
    builder.stock_plan = lambda _: Plan(("fast_math",) * fast_math)
    return tuning.search(builder, time_of)


@pytest.mark.parametrize(
    ("unfused", "turned", "plans"),
    [(200, 80, (Plan(knobs=(("a", 2),)),)), (200, 99.5, (Plan(),)), (200, math.inf, (Plan(),)), (50, 80, None)],
)
def test_the_fastest_wins_unless_by_noise(monkeypatch, unfused, turned, plans):
    times = {None: unfused, (Plan(knobs=(("a", 2),)),): turned}
    choice = chosen(monkeypatch, lambda plans: times.get(plans, 100))
    assert (choice.plans, choice.us, choice.stock_us) == (plans, times.get(plans, 100), 100)


@pytest.mark.parametrize(("exact", "enabled"), [(100.2, ()), (120, ("fast_math",))])
def test_approximate_math_stays_only_where_it_gains(monkeypatch, exact, enabled):
    choice = chosen(monkeypatch, lambda plans: 500 if plans is None else 100 if plans[0].enable else exact, True)
    assert choice.plans == (Plan(enabled),)
    assert ("fast_math" in str(choice)) == bool(enabled)


@pytest.mark.nvfuser
@pytest.mark.skipif(ON_GPU, reason="with a GPU it tunes")
def test_simulation_tunes_nothing():
    op = define("(Tensor x) -> Tensor", torch.sin)
    thunder_ext.register(op, reference=lambda x: x.sin())
    jitted = jit(lambda x: op(x) + 1, executors=thunder_ext.Plugin(tune=True).executors())
    jitted(randn(4))
    assert [region.choice for region in thunder_ext.explain(jitted).regions] == [None]
    assert not choices.directory().exists()
