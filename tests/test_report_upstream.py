"""The private names that the report relies on. When one moves, its test fails by name."""

import functools
import importlib

import pytest
import thunder
import torch
from thunder.dynamo import thunderfx

from thunder_ext.upstream import graphs, interpreter, origins


@pytest.mark.parametrize(
    "name",
    [
        "torch:_C._get_tracing_state",
        "torch:nn.Module._wrapped_call_impl",
        "thunder.core.trace:TraceCtx.set_current_source_location",
        "thunder.core.trace:TraceCtx.push_scope",
        "thunder.core.trace:TraceCtx.tags",
        "thunder.core.jit_ext:JitCtx.computation_trace",
        "thunder.extend:OperatorExecutor.can_execute",
        "thunder.dynamo.compiler:ThunderFXCompiledObject",
    ],
)
def test_name_exists(name):
    module, path = name.split(":")
    functools.reduce(getattr, path.split("."), importlib.import_module(module))


def reach(value, path):
    return functools.reduce(
        lambda x, name: x[int(name)] if name.isdigit() else getattr(x, name), path.split("."), value
    )


def interpreting(hook, fn=None):
    executor = interpreter.lookaside_executor("probe", {origins.MODULE_ENTRY: hook})
    (jitted := thunder.jit(fn or torch.nn.Linear(2, 2), executors=[executor]))(torch.ones(2))
    return jitted


@pytest.mark.parametrize(
    "path",
    [
        "0.ad_hoc_executor",
        "0.computation_trace._current_source_filename",
        "0.computation_trace._current_source_positions",
        "1._proxied_values",
        *(f"1.frame_stack.0.{name}" for name in ("code", "globals", "positions", "inst", "localsplus")),
    ],
)
def test_name_exists_while_a_module_is_interpreted(path):
    seen = []

    def hook():
        contexts = thunder.core.jit_ext.get_jit_ctx(), thunder.core.interpreter.get_interpreterruntimectx()
        seen.append(reach(contexts, path))

    interpreting(hook)
    assert len(seen) == 1


def test_the_interpreter_says_when_it_has_finished():
    assert origins.record_of(thunder.last_traces(interpreting(origins.at_module_entry))[0]) is not None


def test_tags_and_the_functions_own_executor_carry_an_origin_into_the_backward():
    jitted = interpreting(origins.at_module_entry)
    (origin,) = {*map(origins.origin_of, thunder.last_traces(jitted)[0].bound_symbols)} - {None}
    assert origin in map(origins.origin_of, thunder.last_backward_traces(jitted)[-1].bound_symbols)


def test_following_changes_no_trace():
    followed, stock = interpreting(origins.at_module_entry), interpreting(origins.MODULE_ENTRY)
    for last in (thunder.last_traces, thunder.last_backward_traces):
        assert str(last(followed)[-1]).splitlines()[1:] == str(last(stock)[-1]).splitlines()[1:]


@pytest.fixture(scope="module")
def compiled():
    (fn := thunderfx(torch.nn.Sequential(torch.nn.Linear(2, 2))))(torch.ones(2))
    return fn


@pytest.mark.parametrize(
    "path",
    [
        "_func._orig_mod",
        "_backend.subgraph_infos.0.split_graph_module",
        "_backend.subgraph_infos.0.split_reasons",
        "_backend.subgraph_infos.0.thunder_compiled_fns.0._model._lineno_map",
        "_backend.subgraph_infos.0.thunder_compiled_fns.0._lc_cs.last_trace_host_start",
    ],
)
def test_name_exists_on_a_thunderfx_function(compiled, path):
    reach(compiled, path)


def test_dynamo_notes_the_frame_the_source_and_the_module(compiled):
    (graph,) = graphs.last_graphs(compiled)
    first, *_, linear, _ = graph.whole.graph.nodes
    assert graph.whole.meta["dynamo_compile_id"].frame_id is not None
    assert first._dynamo_source is not None
    assert {"stack_trace", "nn_module_stack", "example_value"} <= linear.meta.keys()
    assert graph.origin_of(linear).module == "0"
    assert {name for _, name, _ in graph.inputs()} == {"input", "0.weight", "0.bias"}
