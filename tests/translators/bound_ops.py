"""The installed op behind each shipped binding."""

import importlib
import os

import pytest
import torch

from tests.support import DEVICE, ON_GPU, jit
from thunder_ext import Plugin, bindings
from thunder_ext.ops.operator import look_up, resolve
from thunder_ext.translators.bindings import BINDINGS

BY_NAME = {binding.op: [other for other in BINDINGS if other.op == binding.op] for binding in BINDINGS}
DEFINED_IN = {
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchao": "torchao.quantization.quant_primitives",
    "_C": "tests.translators.vllm_ops",
}
# Triton reads this when it is imported, so it has to be set for the whole process.
INTERPRETS_TRITON = os.environ.get("TRITON_INTERPRET") == "1" and not ON_GPU
RUNS_TRITON = [pytest.mark.nvfuser] if INTERPRETS_TRITON else [pytest.mark.gpu]


def is_liger(name):
    return name.startswith("liger_kernel.")


def installed(name):
    """The op's overload or Function class. Skips the test if its project is not installed."""
    namespace, _, rest = name.partition("::")
    if is_liger(name):
        pytest.importorskip("liger_kernel")
        if INTERPRETS_TRITON:
            importlib.import_module("tests.translators.triton_interpreter")
        return getattr(importlib.import_module(namespace), rest)
    if namespace == "torchao":
        pytest.importorskip("torchao")
    importlib.import_module(DEFINED_IN[namespace])
    return look_up(name if "." in rest else f"{name}.default")


def under_plugin(fn, **options):
    return jit(fn, executors=Plugin(**options).executors())


def binding_of(name):
    """The one for the installed op's schema, or None."""
    op = resolve(installed(name))
    return next((binding for binding in BY_NAME[name] if bindings._has_schema(op, binding.schema)), None)


def samples_of(name, dtype):
    """Each sample of the binding, as the arguments and keywords of a call."""
    schema = resolve(installed(name)).schema
    return [schema.split(sample) for sample in binding_of(name).translation.fit(schema).samples(dtype, DEVICE)]


def call_of(op):
    """`op` as a plain function, which is what Thunder compiles."""
    if isinstance(op, type):
        return lambda *args: op.apply(*args)
    return lambda *args, **kwargs: op(*args, **kwargs)


def same_bits(a, b):
    as_bytes = lambda tensor: tensor.contiguous().view(torch.uint8)
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(as_bytes(a), as_bytes(b))
