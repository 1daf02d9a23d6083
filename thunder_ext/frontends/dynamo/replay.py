"""Replaying a stretch of Dynamo's graph onto Thunder's proxies."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import torch

from ...errors import ThunderExtError, UnsupportedCallError, brief
from ...lowering.builtins import trace_builtin
from ...lowering.rounding import EXTREMES, OWN_CASTS, SELECTING, narrows
from ...ops.invocation import Invocation
from ...ops.operator import is_function_class
from ...planning.tracing import trace_call
from ...reasons import Reason
from ...treatments import Finder
from ...upstream import graphs, origins, passes, sizes, steps, traces
from ...upstream.proxies import TensorProxy, TensorSpec, tensors, torch_dtype
from .ops import Amount, Op, Value, examples_in, map_arguments
from .traceable import PRODUCTS, unpacks

# Their result's dtype is what the program says, also under autocast.
_CASTS = ("to", "type_as", "float", "copy_")
# Thunder would remove a cast together with a later one back, and likewise their gradients.
_ROUNDED = steps.composite("rounded", traces.prims.shallow_copy, lambda grad, y, x: traces.prims.shallow_copy(grad))


class Untraceable(Exception):
    """Some ops have to run as they are after all. `reasons` has them by their position in the stretch."""

    def __init__(self, reasons: dict[int, Reason]) -> None:
        self.reasons = reasons


def replay(ops: Sequence[Op], values: dict[Value, object], find: Finder) -> None:
    """While tracing: add each op's lines, and its result to `values`."""
    memo: dict[Hashable, Invocation] = {}
    rounded = _rounded_as_in_eager(ops)
    for number, op in enumerate(ops):
        file, line = graphs.source_of(op.node)
        origins.begin(origins.Origin(number, line), file)
        passes.set_grad_enabled(op.modes.grad)
        given = (op.args, op.kwargs)
        args, kwargs = map_arguments(lambda x: values[x] if isinstance(x, (torch.fx.Node, Amount)) else x, given)
        try:
            if unpacks(op):
                values[op.node] = op.call(*args)
            elif _returns_its_argument(op):
                values[op.node] = args[0]
            elif op.custom is not None:
                result = trace_call(find(op.custom), args, kwargs, dict(op.modes.autocast), memo)
                values[op.node] = tuple(tensors(result)) if is_function_class(op.custom) else result
            else:
                values[op.node] = _builtin(op, args, kwargs, is_rounded=op.node in rounded)
        except UnsupportedCallError as error:
            raise Untraceable(
                {number: Reason(f"a trace cannot hold it: {error}", "Change the call as that says.")}
            ) from error
        except ThunderExtError:
            raise
        except Exception as error:
            raise Untraceable({number: Reason(f"Thunder cannot trace it ({brief(error)})")}) from error
    origins.end()


def _rounded_as_in_eager(ops: Sequence[Op]) -> set[Value]:
    """The results whose rounding a comparison would show."""
    if _meet_an_extreme({op.node for op in ops if op.custom is None}):
        return {op.node for op in ops}
    selected = (value for op in ops if op.custom is None and op.name in SELECTING for value in op.reads)
    return {value for value in selected if isinstance(value, torch.fx.Node) and len(value.users) > 1}


def _meet_an_extreme(nodes: set[torch.fx.Node]) -> bool:
    """Whether one is among them, or they read one that may have run as it is, or one of its several results."""
    read = {x for node in nodes for x in node.all_input_nodes}
    near = nodes | read | {whole for x in read for whole in x.all_input_nodes}
    extremes = [x for x in near if x.op.startswith("call") and _function_name(x) in EXTREMES]
    return any(example.is_floating_point() for example in examples_in(extremes))


def _function_name(node: torch.fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _returns_its_argument(op: Op) -> bool:
    """As a cast to its own dtype does: history and all, also under `no_grad`. Layouts are the planner's matter."""
    if op.custom is not None or op.destinations or op.name == "contiguous" or "memory_format" in op.kwargs:
        return False
    return bool(op.args) and isinstance(op.args[0], torch.fx.Node) and op.example is graphs.value_of(op.args[0])


def _builtin(op: Op, args: Sequence[object], kwargs: dict[str, object], *, is_rounded: bool) -> object:
    expected = examples_in(op.node) or examples_in(op.destinations)
    dtype, device = expected[0].dtype, expected[0].device
    if device.type in dict(op.modes.autocast) and _is_cast_by_autocast(op, dtype):
        args, kwargs = map_arguments(lambda x: _cast(x, dtype), (args, kwargs))
    symbols, start = sizes.being_traced(), traces.line_count()
    fixed = symbols and len(symbols.fixed_by)
    result = trace_builtin(op.func, args, kwargs, dtype, device)
    if symbols is not None and len(symbols.fixed_by) != fixed:
        raise NotImplementedError("its formula is for one size")
    if any(map(traces.is_left_to_torch, steps.lines_since(start))):
        raise NotImplementedError("it has no formula")
    if examples_in(op.node) and not _is_like(tensors(result), expected):
        raise NotImplementedError("it would get another shape or dtype than in torch")
    if op.name in OWN_CASTS and _rounds(torch_dtype(args[0]), dtype):
        return _ROUNDED(result)
    if is_rounded and isinstance(result, TensorProxy) and not op.destinations:
        parts = [part for line in steps.lines_since(start) for part in traces.primitives(line)]
        return _ROUNDED(result) if parts and narrows(parts[-1]) else result
    return result


def _rounds(before: torch.dtype, after: torch.dtype) -> bool:
    return before is not after and after.is_floating_point and after.itemsize <= before.itemsize


def _is_cast_by_autocast(op: Op, dtype: torch.dtype) -> bool:
    """Autocast narrows the arguments of a product, and widens those of some other ops. The result's dtype shows it."""
    return op.name in PRODUCTS or (dtype is torch.float32 and op.name not in _CASTS and not op.destinations)


def _cast(value: object, dtype: torch.dtype) -> object:
    if not isinstance(value, TensorProxy) or torch_dtype(value) is dtype:
        return value
    is_castable = torch_dtype(value) in (torch.float32, torch.float16, torch.bfloat16)
    return traces.ltorch.to(value, dtype) if is_castable else value


def _is_like(got: Sequence[TensorProxy], expected: Sequence[torch.Tensor]) -> bool:
    def outline(shape: Sequence[int], like: Sequence[int | torch.SymInt]) -> list[float]:
        # A size that varies for Dynamo may be fixed in this trace.
        return [sizes.estimate(size) if isinstance(other, int) else math.inf for size, other in zip(shape, like)]

    return len(got) == len(expected) and all(
        (spec.dtype, spec.device, len(spec.shape)) == (example.dtype, example.device, example.ndim)
        and outline(spec.shape, example.shape) == outline(example.shape, example.shape)
        for spec, example in zip(map(TensorSpec.of, got), expected)
    )
