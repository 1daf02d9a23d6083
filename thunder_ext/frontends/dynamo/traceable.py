"""Which ops go into a trace. Every other runs as it is, with torch's own gradient."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch
from torch.fx import Node

from ... import reasons
from ...ops.operator import Target, is_function_class
from ...reasons import WRITE_TO_A_CLONE, Reason
from ...treatments import Finder
from ...upstream import fakes, graphs, kernel_nodes, stack, traces
from ...upstream.passes import Executor
from ...upstream.proxies import leaves
from . import launches
from .ops import Amount, Op, examples_in


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A fusion ends at each of these. They are traced so that a layer is one piece.
PRODUCTS = _words("linear matmul bmm mm")
VIEWS = _words(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute t T mT movedim expand
    expand_as getitem select narrow split chunk unbind detach"""
)
# Those that nvFuser can take, and for which Thunder's formula and gradient are torch's.
_FUSIBLE = _words(
    """abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or bitwise_xor
    ceil clamp clamp_max clamp_min clip cos cosh div eq erf erfc erfinv exp exp2 expm1 floor floor_divide ge gt isfinite
    isinf isnan le lerp log log10 log1p log2 logical_and logical_not logical_or lt masked_fill maximum minimum mul ne
    neg pow reciprocal remainder round rsqrt sigmoid sign sin sinh sqrt square sub tan tanh true_divide trunc where
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid log_sigmoid mish relu relu6 selu silu
    softplus softsign dropout
    sum mean amax amin max min var var_mean std softmax log_softmax logsumexp layer_norm rms_norm
    to type_as float double half bfloat16 long int bool clone contiguous cat concat stack repeat pad
    copy zero fill setitem
    arange empty empty_like full full_like ones ones_like zeros zeros_like new_empty new_full new_ones new_zeros"""
)
# Thunder's gradients of these are missing, differ from torch's at a kink, or are NaN where an unused branch overflows.
_WITHOUT_GRADIENT_ONLY = _words(
    "atan2 celu elu floor_divide glu hardsigmoid hardswish hardtanh max min mish relu6 remainder selu"
)
_REDUCTIONS = _words("sum mean amax amin max min var var_mean std softmax log_softmax logsumexp layer_norm rms_norm")
_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
_HELD = (Node, Amount, *_CONSTANTS)
NOT_FUSIBLE = Reason("it is not among the built-in ops that fuse")


@functools.cache
def _functions() -> set[object]:
    names = [name + suffix for name in _FUSIBLE | PRODUCTS | VIEWS for suffix in ("", "_")]
    names += ["truediv", "floordiv", "mod", "invert", "and_", "or_", "xor"]
    names += [f"i{name}" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")]
    homes = (torch, torch.Tensor, torch.nn.functional, graphs.NATIVE_FUNCTIONS, operator)
    found = {getattr(home, name) for home in homes for name in names if hasattr(home, name)}
    return found | {torch.Tensor.T.__get__, torch.Tensor.mT.__get__}  # type: ignore[attr-defined]


@stack.with_room
def sorted_out(ops: Sequence[Op], find: Finder, executors: Sequence[Executor]) -> list[Op]:
    """The ops, each with a reason if it runs as it is. One of the user's `executors` may ask for more built-ins."""
    transformed = [index for index, op in enumerate(ops) if graphs.is_of_a_transform(op.node)]
    result: dict[Node, Op] = {}
    for index, op in enumerate(ops):
        if op.func is kernel_nodes.LAUNCH and find.binds:
            op = launches.as_custom_op(op) if find.derives else op.as_it_is(launches.NOT_DERIVED)
        if transformed and transformed[0] <= index <= transformed[-1]:
            reason: Reason | None = Reason("it is under one of torch.func's transforms", reasons.CALL_IT_OUTSIDE)
        elif unpacks(op):
            reason = result[op.args[0]].reason if op.args[0] in result else NOT_FUSIBLE
        else:
            reason = _why_not_custom(op, op.custom, find) if op.custom else _why_not_builtin(op, executors)
            reason = reason or _why_not_these_arguments(op)
        result[op.node] = op if reason is None else op.as_it_is(reason)
    return [*result.values()]


def unpacks(op: Op) -> bool:
    """Whether it only takes one of an op's several results."""
    is_access = bool(op.args) and (op.func is operator.getitem or op.func is getattr)
    return is_access and isinstance(op.args[0], Node) and isinstance(graphs.value_of(op.args[0]), (tuple, list))


def _why_not_custom(op: Op, target: Target, find: Finder) -> Reason | None:
    if is_function_class(target):
        return None if find.knows(target) else Reason("it is an autograd.Function that is not registered")
    known = find(target).op
    if known.has_effect:
        return reasons.HAS_AN_EFFECT
    if known.returns_view:
        return reasons.RETURNS_A_VIEW
    if any(isinstance(leaf, (float, torch.SymFloat)) for leaf in leaves(op.example)):
        return reasons.HAS_AN_UNKNOWN_NUMBER
    return None


def _why_not_builtin(op: Op, executors: Sequence[Executor]) -> Reason | None:
    if op.func is graphs.CHECKPOINT:
        return Reason("it is a checkpoint, whose ops are compiled apart")
    if op.name.startswith("triton_kernel_wrapper"):
        return Reason("it launches a Triton kernel, which is read only under the backend or a Plugin")
    if graphs.is_higher_order(op.func):
        return Reason("it runs a function of its own")
    if op.func not in _functions():
        symbol = traces.thunder_function(op.func)
        is_asked_for = any(getattr(symbol, "id", None) in executor.implmap for executor in executors)
        return None if is_asked_for else NOT_FUSIBLE
    if not (op.destinations or op.made):
        return Reason("it computes no tensor")
    if op.destinations and any(graphs.is_plain(x) and is_expanded(x) for x in examples_in(op.destinations)):
        return Reason("it writes to an expanded tensor, which a copy cannot", WRITE_TO_A_CLONE)
    if "out" in op.kwargs or op.kwargs.get("requires_grad") or op.kwargs.get("pin_memory"):
        return Reason("Thunder lacks one of its keywords")
    if op.name in ("getitem", "setitem") and not _is_plain_index(op.args[1]):
        return Reason("it indexes with tensors or lists")
    if op.name == "detach" and op.example.requires_grad:
        return Reason("a later write gives its result a history of its own", WRITE_TO_A_CLONE)
    if any(example.requires_grad for example in op.made) and not _has_torchs_gradient(op):
        return Reason("Thunder's gradient of it is missing, or is not torch's at some values")
    if op.name in ("max", "min") and (len(op.args) > 1 or op.kwargs):
        return Reason("Thunder lacks this form of it")
    if op.name in _REDUCTIONS and not _is_a_plain_reduction(op):
        return Reason("Thunder lacks this form of it")
    if _may_overflow_fp8(op):
        return Reason("a fused cast to fp8 saturates, and torch's overflows; it fuses directly after a clamp")
    if op.name.startswith(("clamp", "clip")) and any(
        type(x) is float and math.isnan(x) for x in (*op.args, *op.kwargs.values())
    ):
        return Reason("what a bound of NaN does depends on torch's kernel")
    if any(type(leaf) is float and leaf == 0 and math.copysign(1, leaf) < 0 for leaf in op.args):
        return Reason("Thunder takes -0.0 for 0.0")
    if len({graphs.device_of(x) for x in (*op.made, *op.given) if x.ndim}) > 1 or _moves(op):
        return Reason("it moves a tensor to another device")
    if op.name in ("var", "var_mean", "std") and not all(isinstance(n, int) for n in op.given[0].shape[-1:]):
        return Reason("Thunder's gradient of it is for one size")
    return None


def is_expanded(example: torch.Tensor) -> bool:
    steps = zip(map(graphs.hint_of, example.stride()), map(graphs.hint_of, example.shape))
    return any(stride == 0 and size != 1 for stride, size in steps)


def _has_torchs_gradient(op: Op) -> bool:
    if any(x.requires_grad and 0 in graphs.shape_of(x) for x in (*op.made, *op.given)):
        # Thunder makes what is empty out of nothing, and so loses its history.
        return False
    if (name := op.name.removesuffix("_")) == "pow":
        base, exponent = (*op.args, *op.kwargs.values())[:2]
        return (isinstance(exponent, (int, float)) and exponent != 0) or (isinstance(base, (int, float)) and base > 0)
    if name.startswith(("clamp", "clip")):
        return name == op.name and len(examples_in([*op.args, *op.kwargs.values()])) == 1
    if name in ("ceil", "floor", "round", "sign", "trunc") and name != op.name:
        return False
    return name not in _WITHOUT_GRADIENT_ONLY and op.kwargs.get("rounding_mode") is None


def _may_overflow_fp8(op: Op) -> bool:
    dtypes = {x.dtype for x in (examples_in([op.node, *op.destinations]) if op.destinations else op.made)}
    narrow = [dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize == 1]
    if not narrow:
        return False
    is_blank = op.name.removeprefix("new_").removesuffix("_like") in ("empty", "zeros", "ones")
    if is_blank or all(x.dtype in narrow for x in op.given):
        return False
    source = op.args[0]
    if not isinstance(source, Node) or str(getattr(source.target, "__name__", source.target)) not in ("clamp", "clip"):
        return True
    bounds = [*source.args[1:], *source.kwargs.values()]
    return len(bounds) != 2 or not all(
        isinstance(x, (int, float)) and abs(x) <= torch.finfo(narrow[0]).max for x in bounds
    )


def _is_a_plain_reduction(op: Op) -> bool:
    shape = op.given[0].shape
    is_unbiased_alone = len(op.args) == 2 and isinstance(op.args[1], bool)
    has_elements = bool(shape) and not any(isinstance(size, int) and size == 0 for size in shape)
    # Normalizing one element gives nothing but rounding.
    is_trivial = op.name == "layer_norm" and isinstance(shape[-1], int) and shape[-1] == 1
    return has_elements and not (is_unbiased_alone or is_trivial) and repr(op.kwargs.get("correction", 1)).isdecimal()


def _moves(op: Op) -> bool:
    return op.name in ("to", "type_as", "copy_") and len({x.device for x in (*op.made, *op.given)}) > 1


def _is_plain_index(key: object) -> bool:
    parts = key if isinstance(key, tuple) else (key,)
    return not examples_in(key) and not any(isinstance(part, (list, tuple, bool)) for part in parts)


def _why_not_these_arguments(op: Op) -> Reason | None:
    given, made = op.given, op.made
    if not all(map(graphs.is_plain, (*given, *made))):
        return reasons.IS_A_SUBCLASS
    numbers = (graphs.value_of(value) for value in op.reads if isinstance(value, Node))
    if (unknown := graphs.data_symbols(op.example)) and unknown - graphs.data_symbols(
        [x for x in numbers if x is not None]
    ):
        return reasons.SHAPE_DEPENDS_ON_DATA if made else reasons.HAS_AN_UNKNOWN_NUMBER
    if op.custom is None:
        if any(example.is_complex() for example in (*given, *made)):
            return Reason("it computes with complex numbers")
        if not all(isinstance(leaf, _HELD) for leaf in op.arguments):
            return Reason("it takes an object that a trace cannot hold")
        if op.name == "view" and made[0].dtype != given[0].dtype:
            return Reason("it reads memory as another dtype")
    if op.destinations and op.modes.inference:
        return Reason("it writes in place inside a block of inference_mode", reasons.WRITE_TO_A_CLONE)
    return None


def is_view(op: Op) -> bool:
    """Whether a result of it shares memory with an argument."""
    given = {fakes.storage_id(example) for example in op.given}
    return any(fakes.storage_id(example) in given for example in op.made)
