"""The private names and the habits of Triton and Dynamo that deriving relies on. When one moves, its test fails."""

import ast
import functools
import importlib
import inspect
import pathlib

import pytest
import torch
import triton

from tests.deriving import launchers
from thunder_ext.deriving import ir
from thunder_ext.upstream import library
from thunder_ext.upstream import triton as adapter

IMPORTED = sorted(
    {
        f"{node.module}:{alias.name}"
        for node in ast.walk(ast.parse(pathlib.Path(adapter.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("triton")
        for alias in node.names
    }
)
REACHED = [
    "triton.runtime.jit:JITFunction._pack_args",
    "triton.compiler:ASTSource.make_ir",
    "triton._C.libtriton:ir.pass_manager",
    "triton._C.libtriton:ir.load_dialects",
    *(f"triton._C.libtriton:passes.common.add_{name}" for name in ("inliner", "canonicalizer", "symbol_dce")),
    "triton._C.libtriton:passes.ttir.add_rewrite_tensor_pointer",
    *(f"tests.deriving.launchers:gate_kernel.{name}" for name in ("params", "signature", "pre_run_hooks", "debug")),
    *(f"tests.deriving.launchers:tuned_kernel.{name}" for name in ("configs", "early_config_prune", "fn.values")),
    "torch._dynamo.variables.builder:VariableBuilder._wrap",
    "torch._higher_order_ops.triton_kernel_wrap:kernel_side_table.get_constant_args",
    "torch:_C._pop_torch_function_stack",
    "torch:_C._push_on_torch_function_stack",
    "torch:_C._len_torch_function_stack",
]


@pytest.mark.parametrize("name", IMPORTED + REACHED)
def test_name_exists(name):
    module, path = name.split(":")
    assert functools.reduce(getattr, path.split("."), importlib.import_module(module)) is not inspect.Parameter.empty


def test_the_installed_triton_is_the_supported_one():
    assert triton.__version__.startswith(adapter.SUPPORTED)


def test_the_ir_has_types_registers_and_lines():
    launches = []
    with adapter.launches_go_to(launches.append):
        launchers.gate(torch.ones(5), torch.ones(5, dtype=torch.float16))
    text, parameters = launches[0].intermediate_form()
    function = ir.parse(text)
    assert parameters == ["X", "G", "Y", "count", "scale"] and len(function.operands) == 5
    assert function.types[1] == ir.Type((), torch.float16, True)
    (store,) = (each for each in ir.instructions_in(function) if each.name == "store")
    assert (store.types, len(store.operands)) == ((ir.Type((64,), torch.float32, True),), 3)
    assert store.line == f"{launchers.__file__}:{launchers.gate_kernel.fn.__code__.co_firstlineno + 4}"


def test_a_custom_op_gives_up_its_functions():
    def on_gpu(x):
        return x + 1

    op = torch.library.custom_op("deriving::parts", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    overload = library.overload_of(op)
    assert not library.has_own_cpu_kernel(overload)
    op.register_kernel("cuda")(on_gpu)
    op.register_autograd(backward := lambda ctx, grad: grad)
    assert (library.cuda_kernel_of(overload), library.backward_of(overload)) == (on_gpu, backward)
    assert library.has_own_cpu_kernel(overload)
