"""Hugging Face models with custom norm, activation and rope ops, forward and backward."""

import collections

import pytest
import thunder
import torch

from examples import model_ops
from tests.fx_support import Fx
from tests.support import DEVICE, ON_GPU, jit
from tests.tiny_models import NORMS, assert_same, batch, build, outcome, transformers
from thunder_ext import Plugin, explain

pytestmark = [
    pytest.mark.nvfuser,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error:The jitted function", "error::thunder_ext.FallbackWarning"),
]


def assert_all_fused(calls, name, backward):
    activation = "geglu" if name.startswith("gemma") else "swiglu"
    expected = {"rms_norm": NORMS[name], "rope": 2, activation: 1}
    assert collections.Counter(call.op.removeprefix("model_ops::") for call in calls) == expected
    assert {(call.fused, call.backward) for call in calls} == {(True, backward)}


def under_plugin(model):
    return jit(model, executors=Plugin().executors())


def line_names(jitted):
    return [line.sym.name for line in thunder.last_traces(jitted)[-1].bound_symbols]


@pytest.mark.parametrize(
    ("name", "kind", "backward"),
    [
        ("llama", "plain", "fused"),
        ("llama", "packed", "original"),
        ("qwen3", "padded", "fused"),
        ("gemma", "plain", "original"),
        ("gemma3_text", "plain", "fused"),
    ],
)
def test_under_jit(name, kind, backward):
    model, inputs = build(name), batch(kind)
    expected = outcome(model, model, inputs)
    jitted = under_plugin(model)
    with model_ops.patched(model), model_ops.registered(backward):
        assert_same(outcome(jitted, model, inputs), expected)
    report = explain(jitted)
    assert_all_fused(report.calls, name, backward)
    # nvFuser is shown no mask, and where eager does without one, none is made.
    assert not any("cumsum" in region.ops for region in report.regions)
    assert ("make_attention_mask" in line_names(jitted)) == (kind != "plain" or name == "gemma3_text")


@pytest.mark.parametrize(
    ("name", "kind", "plugin"), [("llama", "plain", False), ("qwen3", "padded", True), ("gemma", "padded", False)]
)
def test_under_thunderfx(name, kind, plugin):
    model, inputs = build(name), batch(kind)
    expected = outcome(model, model, inputs)
    compiled = Fx(model, Plugin(require=True) if plugin else None, () if plugin else Plugin().executors()[:1])
    with model_ops.patched(model), model_ops.registered("fused"):
        assert_same(outcome(compiled, model, inputs), expected)
    assert_all_fused(compiled.calls, name, "fused")
    assert len(compiled.graphs) == 1
    # Thunder leaves these two steps of the mask to Inductor, with or without custom ops.
    assert all("new_ones" in split or "diff" in split for split in compiled.splits), compiled.splits


def test_a_model_with_no_custom_op_under_thunder_compile():
    model, inputs = build("llama"), batch()
    compiled = thunder.compile(model, plugins=[Plugin()])
    assert_same(outcome(compiled, model, inputs), outcome(model, model, inputs))
    assert bool(explain(compiled).regions) == ON_GPU


def test_gradient_checkpointing():
    model, inputs = build("llama"), batch()
    expected = outcome(model, model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    jitted = under_plugin(model.train())
    with model_ops.patched(model), model_ops.registered("fused"):
        assert_same(outcome(jitted, model, inputs), expected)
    assert_all_fused(explain(jitted).calls, "llama", "fused")


def test_hidden_states_are_returned():
    model, ids = build("llama"), batch()["input_ids"]
    with torch.no_grad():
        got = under_plugin(model)(ids, use_cache=False, output_hidden_states=True).hidden_states
        torch.testing.assert_close(got, model(ids, use_cache=False, output_hidden_states=True).hidden_states)
    assert len(got) == 2


@torch.no_grad()
def test_a_key_value_cache_is_returned_and_extended():
    def step(runner, ids, **given):
        result = runner(ids, **given)
        (layer,) = result.past_key_values.layers
        return result.past_key_values, (result.logits, layer.keys.clone(), layer.values.clone())

    model = build("llama").eval()
    jitted = under_plugin(model)
    # The second round reuses the trace, and has to get a cache of its own.
    rounds = [(step(jitted, ids), step(model, ids)) for ids in (batch()["input_ids"], batch()["input_ids"])]
    assert thunder.cache_misses(jitted) == 1
    token = torch.tensor([[5], [9]], device=DEVICE)
    for (our_cache, ours), (their_cache, theirs) in rounds:
        assert type(our_cache) is transformers.DynamicCache
        torch.testing.assert_close(ours, theirs)
        extended, ours = step(jitted, token, past_key_values=our_cache)
        torch.testing.assert_close(ours, step(model, token, past_key_values=their_cache)[1])
        assert extended is our_cache and our_cache.get_seq_length() == 17


def test_the_example(capsys):
    from examples import smollm

    assert smollm.main(["--random-weights", "--layers", "1", "--tokens", "4", "--steps", "3"]) == 0
    printed = capsys.readouterr().out
    assert "6 of 6 custom-op calls fused" in printed
    assert "The tokens are the same" in printed


def test_the_example_names_a_folder_that_holds_no_model(tmp_path):
    from examples import smollm

    with pytest.raises(SystemExit, match="cannot be loaded(.|\n)*--random-weights"):
        smollm.main([str(tmp_path)])
