"""The planner as a list of passes."""

import logging

import pytest
import torch

from tests.support import compiled, randn
from thunder_ext.planning import pipeline

pytestmark = pytest.mark.nvfuser


def fn(x):
    y = x.sin()
    return y.mul_(2) + 1


def test_each_pass_logs_its_result(caplog):
    with caplog.at_level(logging.DEBUG, "thunder_ext.passes"):
        compiled(fn)(randn(4))
    shown = dict(message.removeprefix("After ").split(":\n", 1) for message in caplog.messages if message)
    assert [*shown][: len(pipeline.PASSES)] == [run.__name__ for run in pipeline.PASSES]
    assert "copy_" in shown["infer_layouts"] and "copy_" not in shown["functionalize"]


def test_a_pass_can_be_run_alone_on_what_those_before_it_make(monkeypatch):
    seen = []

    def try_it(draft):
        seen.append((draft.has_writes, pipeline.functionalize(draft).has_writes))
        return draft

    monkeypatch.setattr(pipeline, "PASSES", (pipeline.open_writes, try_it, *pipeline.PASSES[1:]))
    torch.testing.assert_close(compiled(fn)(x := randn(5)), fn(x))
    assert seen == [(False, True)]
