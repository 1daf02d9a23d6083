"""Hugging Face models with custom norm, activation and rope ops, forward and backward."""

import collections

import pytest
import thunder
import torch

from examples import model_ops
from tests.support import DEVICE, ON_GPU, compiled, jit
from tests.tiny_models import NORMS, assert_same, batch, build, outcome, transformers
from thunder_ext import Plugin, explain
from thunder_ext.frontends.dynamo import history
from thunder_ext.upstream.dynamo import backend_of

pytestmark = [
    pytest.mark.nvfuser,
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::thunder_ext.FallbackWarning"),
]


def assert_all_fused(calls, name, backward):
    activation = "geglu" if name.startswith("gemma") else "swiglu"
    expected = {"rms_norm": NORMS[name], "rope": 2, activation: 1}
    assert collections.Counter(call.op.removeprefix("model_ops::") for call in calls) == expected
    assert {(call.fused, call.backward) for call in calls} == {(True, backward)}


def under_plugin(model):
    return jit(model, executors=Plugin().executors())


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
    assert report.notes == []


@pytest.mark.parametrize("name", ["qwen3", "gemma"])
def test_on_the_backend_each_new_length_reuses_the_second(name):
    model = build(name, layers=3)
    model_ops.register("fused")
    runner, traces = compiled(model, require=True), []
    for length in (16, 11, 23, 8, 64):
        inputs = batch("padded", length)
        expected = outcome(model, model, inputs)
        with model_ops.patched(model):
            assert_same(outcome(runner, model, inputs), expected)
        traces.append(explain(runner).recompilations)
    assert len(traces[1]) == 1
    assert traces[1] == traces[-1]


def test_a_model_with_no_custom_op_under_thunder_compile():
    model, inputs = build("llama"), batch()
    runner = thunder.compile(model, plugins=[Plugin()])
    assert_same(outcome(runner, model, inputs), outcome(model, model, inputs))
    assert bool(explain(runner).regions) == ON_GPU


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


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens_and_does_not_compile_for_each(cache):
    model, inputs = build("qwen3", layers=2).eval(), batch()
    given = {"input_ids": inputs["input_ids"], "attention_mask": torch.ones_like(inputs["input_ids"])}
    given["attention_mask"][0, :3] = 0
    options = {"do_sample": False, "max_new_tokens": 12, "pad_token_id": 0, "disable_compile": True}
    options["cache_implementation"] = cache
    expected = model.generate(**given, **options)
    model_ops.register()
    model.compile(backend="thunder_ext", options={"simulate": not ON_GPU, "require": True})
    with model_ops.patched(model):
        assert torch.equal(model.generate(**given, **options), expected)
    report = explain(model)
    assert len(report.recompilations) <= 3, report.recompilations
    assert len(report.calls) == 15


def test_the_example(capsys):
    from examples import smollm

    assert smollm.main(["--random-weights", "--layers", "1", "--tokens", "4", "--steps", "4"]) == 0
    printed = capsys.readouterr().out
    assert "6 of 6 custom-op calls fused" in printed
    assert "The tokens are the same" in printed


def test_the_example_names_a_folder_that_holds_no_model(tmp_path):
    from examples import smollm

    with pytest.raises(SystemExit, match="cannot be loaded(.|\n)*--random-weights"):
        smollm.main([str(tmp_path)])


@pytest.mark.nvfuser
def test_what_comes_before_the_first_attention_shares_its_trace_with_the_later_layers():
    model = build("qwen3", layers=4).train()
    assert_same(outcome(runner := compiled(model), model, inputs := batch()), outcome(model, model, inputs))
    legs = [leg for _, own in history.legs_of(backend_of(runner).last_call) for leg in own]
    ropes = [leg for leg in legs if isinstance(leg, history.Traced) and "neg" in [op.name for op in leg.stretch.ops]]
    assert len(ropes) == 4 and len({leg.compiled.forward for leg in ropes}) == 1


@pytest.mark.nvfuser
def test_what_comes_after_the_last_attention_shares_its_trace_with_the_earlier_layers():
    model = build("qwen3", layers=4).train()
    assert_same(outcome(runner := compiled(model), model, inputs := batch()), outcome(model, model, inputs))
    legs = [leg for _, own in history.legs_of(backend_of(runner).last_call) for leg in own]
    gates = [leg for leg in legs if isinstance(leg, history.Traced) and "silu" in [op.name for op in leg.stretch.ops]]
    assert len(gates) == 4 and len({leg.compiled.forward for leg in gates}) == 1
