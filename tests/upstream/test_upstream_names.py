"""The private names that `thunder_ext.upstream` relies on. When one moves, its test fails by name."""

import ast
import functools
import importlib
import inspect
import pathlib
import re

import pytest
import thunder
import torch

import thunder_ext
from thunder_ext.kernels import schedules
from thunder_ext.upstream import dynamo, interpreter, liger, nvfuser

ADAPTER = pathlib.Path(thunder_ext.upstream.__file__).parent
TREES = [ast.parse(path.read_text()) for path in sorted(ADAPTER.glob("*.py"))]
# One that is imported with its module has failed by name before any test runs.
IMPORTED = sorted(
    {
        f"{node.module}:{alias.name}"
        for tree in TREES
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        and node not in tree.body
        and not node.level
        and node.module.split(".")[0] in ("torch", "thunder")
        for alias in node.names
    }
)
REACHED = [
    "thunder:_get_cache_info",
    "thunder:thunder_general_jit",
    "thunder:CacheEntry",
    "thunder.dynamo.compiler:ThunderFXCompiledObject",
    "thunder.dynamo.compiler:ThunderCompiler",
    "thunder.extend:OperatorExecutor.can_execute",
    "torch:_TorchCompileWrapper",
    "torch:_fused_sdp_choice",
    "torch:Tensor._has_symbolic_sizes_strides",
    "torch:_C._construct_storage_from_data_pointer",
    "torch:_C._cuda_isHistoryEnabled",
    "torch:_C._cuda_clearCublasWorkspaces",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._functorch.is_functorch_wrapped_tensor",
    "torch:cuda.memory._record_memory_history",
    "torch:cuda.memory._snapshot",
    "torch:ops.higher_order.tag_activation_checkpoint",
    "torch:amp._enter_autocast",
    "torch:autograd.grad_mode._enter_inference_mode",
    "torch._dynamo:optimize",
    "torch._dynamo.eval_frame:OptimizeContext",
    "torch._dynamo.eval_frame:cached_backends",
    "torch._dynamo.eval_frame:set_code_exec_strategy",
    "torch._dynamo.exc:Unsupported.remove_from_stats",
    "torch._dynamo.trace_rules:check",
    "torch._dynamo.utils:counters",
    "torch._dynamo.utils:guard_failures",
    "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function",
    "torch._dynamo.variables.builder:wrap_to_fake_tensor_and_record",
    *(
        f"torch._dynamo.config:{name}"
        for name in re.findall(r"^        (\w+)=", inspect.getsource(dynamo._configured), re.MULTILINE)
    ),
    "thunder:_with_cache_info_ctx",
    "thunder.core.utils:is_cpu_scalar_tensor",
    "thunder.core.jit_ext:_general_jit_lookaside_map",
    "thunder.core.jit_ext:_jit_ctx",
    "thunder.core.jit_ext:get_jit_ctx",
    "thunder.core.jit_ext:interpreter_needs_wrap",
    "thunder.core.jit_ext:record_source_loc_in_symbol_header",
    "thunder.core.jit_ext:recursively_proxy",
    "thunder.core.jit_ext:should_register_for_prologue",
    "thunder.core.jit_ext:JitCtx.add_constraint",
    "thunder.core.proxies:TensorProxy.dtype.fget",
    "thunder.torch:checkpoint",
    "torch:ops.higher_order.autograd_function_apply",
    "torch._dynamo.variables:SkipFunctionVariable.call_function",
    "torch._dynamo.variables:UserMethodVariable.call_function",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_obj_hasattr",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.var_getattr",
    "torch._dynamo.variables.misc:RandomVariable.call_method",
    "thunder.core.interpreter:get_interpreterruntimectx",
    "thunder.core.symbol:Symbol._bind_postprocess",
    "thunder.core.symbol:BoundSymbol._call_ctx",
    "thunder.core.symbol:Symbol.normalize",
    "thunder.core.symbol:tree_flatten",
    "thunder.core.symbol:tree_flatten_with_dataclass",
    "thunder.core.transform_common:_remove_noop_subsymbols",
    "thunder.core.transform_common:tree_flatten",
    "thunder.core.utils:tree_flatten",
    "thunder.executors.nvfuserex:nvfuser_version",
    "thunder.executors.passes:transform_for_execution",
    "thunder.executors.passes:_update_fusion_call_ctx",
    "thunder.core.jit_ext:JitCtx.ad_hoc_executor",
    "thunder.core.trace:TraceCtx.push_scope",
    "thunder.core.trace:TraceCtx.set_current_source_location",
    "thunder.torch:_torch_to_thunder_function_map",
    "torch:_C._ensureCUDADeviceGuardSet",
    "torch:_foreach_copy_",
    "torch:_C._cuda_getCurrentRawStream",
    "torch:_C._cuda_getDevice",
    "torch:_C._is_any_autocast_enabled",
    "torch:_C._set_grad_enabled",
    "torch:_C._jit_resolve_packet",
    "torch:_C._dispatch_get_all_op_names",
    "torch:_C.parse_schema",
    "torch:Tensor._version",
    "torch:_C._autograd._get_current_graph_task_keep_graph",
    "torch:UntypedStorage._cdata",
    "torch._subclasses.fake_tensor:DataDependentOutputException",
    "torch._subclasses.fake_tensor:DynamicOutputShapeException",
]


@pytest.mark.parametrize("name", IMPORTED + REACHED)
def test_name_exists(name):
    module, path = name.split(":")
    functools.reduce(getattr, path.split("."), importlib.import_module(module))


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    "name",
    [
        "ex",
        "nvFuserExecutor.cse",
        "register_supported",
        "get_translator",
        "getnv",
        "lcdtype_to_nvdtype",
        "device_supports_fp8",
        "FusionDefinitionWrapper.enable_options",
        "FusionDefinitionWrapper.disable_options",
        "FusionDefinitionWrapper.save_fake_inputs",
        "FusionDefinitionWrapper.store_inputs",
        "ex._implmap",
        "ex._lookasides",
    ],
)
def test_name_exists_in_thunders_nvfuser_executor(name):
    functools.reduce(getattr, name.split("."), nvfuser.impl())


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    "name",
    [
        "schedule.can_schedule",
        "schedule.compute_heuristics",
        "schedule.schedule",
        "KernelExecutor.compile",
        "KernelExecutor.run",
        "Fusion.print_kernel",
        "FusionExecutorCache.execute",
        "FusionExecutorCache.get_cuda_kernel",
        *(f"SchedulerType.{kind}" for kind in schedules.KINDS),
        *(f"ParallelType.{kind}" for kind in ("serial", "block_y", "grid_x", "grid_y")),
    ],
)
def test_name_exists_in_nvfuser(name):
    """upstream/scheduling.py"""
    functools.reduce(getattr, name.split("."), nvfuser.api())


@pytest.mark.nvfuser
def test_nvfuser_has_each_scheduling_parameter_that_is_read_or_set():
    """`p` in kernels/schedules.py"""
    nv, tree = nvfuser.api(), ast.parse(inspect.getsource(schedules))
    holders = [nv.PointwiseParams, nv.ReductionParams, nv.LaunchParams, nv.CompileParams]
    used = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and re.search(r"\b(p|parameters|[lc]params)$", ast.unparse(node.value))
    }
    assert "maxrregcount" in used
    assert not used - {name for holder in holders for name in dir(holder)}


@pytest.mark.nvfuser
def test_executing_a_definition_takes_options():
    """`launcher` in upstream/nvfuser.py, and `with_options` in upstream/scheduling.py"""
    parameters = inspect.signature(nvfuser.api().FusionDefinition.execute).parameters
    assert {"device", "save_repro_inputs", "_enable_options", "_disable_options"} <= parameters.keys()


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("apply_transforms_and_build_cache_entry", "transforms"),
        ("apply_transforms_and_build_cache_entry", "computation_traces"),
        ("get_computation_and_inputs", "get_computation_and_inputs_fn"),
    ],
)
def test_variable_exists_in_thunder_jit(function, name):
    code = getattr(thunder.compile_data(thunder.jit(torch.sin)), function).__code__
    assert name in code.co_freevars + code.co_varnames + code.co_cellvars


@pytest.mark.parametrize(
    "code", [interpreter._UNWRAPPER, thunder.core.jit_ext.thunder_general_jit.__code__], ids=lambda code: code.co_name
)
def test_the_interpreter_holds_args_and_kwargs(code):
    assert {"args", "kwargs"} <= {*code.co_varnames, *code.co_cellvars}


def test_thunder_has_a_lookaside_to_fall_back_on():
    assert interpreter.FUNCTION_APPLY in thunder.core.jit_ext._general_jit_lookaside_map


@pytest.mark.parametrize(
    "name", ["_opoverload._schema", "_opoverload._overloadname", "_backward_fn", "_setup_context_fn"]
)
def test_name_exists_on_a_custom_op(name):
    from examples.mul import mul

    functools.reduce(getattr, name.split("."), mul)


def test_fake_mode_can_forbid_data_pointers():
    assert hasattr(torch._subclasses.fake_tensor.FakeTensorMode(), "_allow_unsafe_data_ptr_access")


def test_thunderfx_gives_its_parts_an_option_of_its_own():
    """`request_of_thunderfx` in upstream/jitted.py"""
    from thunder.dynamo import ThunderCompiler

    assert "thunderfx_disable_split_autograd" in ThunderCompiler().thunder_options


@pytest.mark.parametrize(
    "name",
    [
        f"{liger.DISPATCH}:dispatch",
        f"{liger.DISPATCH}:get_registered",
        f"{liger.DISPATCH}:resolve_impl",
        "liger_kernel.backends.registry:OpImpl.forward",
        "liger_kernel.backends.registry:OpImpl.autograd_function",
    ],
)
def test_name_exists_in_a_models_library(name):
    pytest.importorskip(name.split(".")[0])
    test_name_exists(name)


def test_ligers_loss_has_the_parameters_that_its_fake_kernel_names():
    ((name, (fake_kernel, _)),) = liger.FAKE_KERNELS.items()
    module, function = name.split("::")
    theirs = [*inspect.signature(getattr(pytest.importorskip(module), function).forward).parameters][1:]
    *ours, _ = inspect.signature(fake_kernel).parameters
    assert theirs[: len(ours)] == ours


@pytest.mark.parametrize("name", ["_model", "_overrides_parameters", "_overrides_buffers"])
def test_name_exists_in_a_jitted_module(name):
    jitted = thunder.jit(model := torch.nn.Linear(1, 1))
    getattr(thunder.compile_data(jitted)._thunder_module_map[id(model)], name)
