"""Finding a cross-entropy over many classes, and the linear that its logits come from."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from ...ops.operator import function_name, is_function_class
from ...reasons import Reason
from ...runtime.linear_loss import LinearCrossEntropy
from ...runtime.loss import CrossEntropy, Fusing
from ...treatments import registered
from ...upstream import graphs, liger
from .compiler import Compiler
from .cutting import with_reasons
from .ops import Listing, Op
from .wiring import Wiring, arguments_of, is_plain_call, left_out, replaced

_PARAMETERS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# With fewer logits than this, torch's own kernels are done before these have been launched.
_WORTH_IT = 2**22
_OWN_KERNELS = Reason("it has kernels of its own, which make no copy of the logits")
_WITH_THE_LOSS = Reason("its backward runs with that of its loss, in chunks")
_IN_LARGE_CHUNKS = Reason("thunder_ext computes it in a few large chunks, in its place", "Nothing is lost.")
_READ_AS_THEY_ARE = Reason("it is left out, and the loss reads the logits as they are")

Runner = Callable[[GraphModule], Callable[..., Sequence[torch.Tensor]]]


def with_lean_losses(ops: Sequence[Op], listing: Listing, compiler: Compiler, runner_of: Runner) -> list[Op]:
    calls = [op for op in ops if is_plain_call(op, functional.cross_entropy) and _is_covered(op, compiler)]
    if not calls:
        return [*ops]
    wiring, replacements = Wiring(ops, listing), dict[Op, list[Op]]()
    for op in calls:
        given = arguments_of(op, _PARAMETERS)
        logits, copies = _before_copies(given["input"], op, wiring)
        if wiring.is_written(logits, after=copies[0] if copies else op):
            continue
        operands: Sequence[Node | None] = ()
        if (linear := _linear_of(logits, op, wiring)) is not None:
            operands = _operands_of(linear)
            replacements[linear] = [linear.as_it_is(_WITH_THE_LOSS)]
        call = CrossEntropy(
            _fusing(runner_of, given["input"]),
            given.get("ignore_index", -100),
            given.get("reduction", "mean"),
            op.example.dtype,
            are_logits_seen=not wiring.has_one_reader(logits),
        )
        lean = dataclasses.replace(
            op, call=call, args=(logits, given["target"], *operands), kwargs={}, reason=_OWN_KERNELS
        )
        replacements |= {copy: [] for copy in copies}
        replacements[op] = [*(left_out(copy, _READ_AS_THEY_ARE) for copy in copies), lean]
    return replaced(ops, replacements)


def _is_covered(op: Op, compiler: Compiler) -> bool:
    given = arguments_of(op, _PARAMETERS)
    logits, target = (graphs.value_of(given[name]) for name in _PARAMETERS[:2])
    if logits.ndim != 2 or logits.dtype not in _FLOATS or (target.ndim, target.dtype) != (1, torch.int64):
        return False
    has_options = any(given.get(name) is not None for name in ("weight", "size_average", "reduce"))
    is_simple = not has_options and given.get("label_smoothing", 0) == 0 and type(given.get("ignore_index", 0)) is int
    return is_simple and _is_large(*logits.shape) and compiler.fuses_on(logits.device)


def _before_copies(node: Node, loss: Op, wiring: Wiring) -> tuple[Node, list[Op]]:
    """The logits before they were widened or flattened for the loss alone, and the ops that did so."""
    copies: list[Op] = []
    while (op := wiring.builtin(node)) and op.args and wiring.has_one_reader(node) and op.modes == loss.modes:
        if op.name not in ("view", "reshape", "flatten", "contiguous", "float", "to"):
            break
        old, new = graphs.value_of(op.args[0]), op.example
        if not (graphs.is_plain(old) and old.ndim >= 2 and old.device == new.device and old.dtype in _FLOATS):
            break
        keeps_values = new.dtype is old.dtype or (new.dtype is torch.float32 and op.name != "view")
        if not keeps_values or graphs.expression_of(old.shape[-1]) != graphs.expression_of(new.shape[-1]):
            break
        node, copies = op.args[0], [op, *copies]
    return node, copies


def _operands_of(linear: Op) -> list[Any]:
    return [*map(arguments_of(linear, names := ("input", "weight", "bias")).get, names)]


def _linear_of(logits: Node, loss: Op, wiring: Wiring) -> Op | None:
    op = wiring.builtin(logits)
    if (
        op is None
        or op.func is not functional.linear
        or op.reason
        or op.modes != loss.modes
        or not op.example.requires_grad
    ):
        return None
    _, weight, bias = operands = _operands_of(op)
    is_plain = graphs.value_of(weight).ndim == 2 and (
        bias is None or graphs.value_of(bias).shape == op.example.shape[-1:]
    )
    return op if is_plain and not wiring.is_written([logits, *operands], after=op) else None


def with_large_chunks(ops: Sequence[Op], compiler: Compiler, runner_of: Runner) -> list[Op]:
    """Liger's fused linear cross-entropy works in chunks so small that its products take four times as long."""
    calls = {op: call for op in ops if (call := _in_large_chunks(op, compiler, runner_of)) is not None}
    ops = replaced(ops, {op: [call] for op, call in calls.items()})
    return with_reasons(ops, dict.fromkeys(calls.values(), _IN_LARGE_CHUNKS)) if calls else ops


def _in_large_chunks(op: Op, compiler: Compiler, runner_of: Runner) -> Op | None:
    if not is_function_class(op.custom) or function_name(op.custom) != liger.LINEAR_CROSS_ENTROPY:
        return None
    if (
        op.reason
        or op.modes.autocast
        or registered(op.custom)
        or (given := liger.plain_loss(op.custom, op.args)) is None
    ):
        return None
    *tensors, ignore_index, reduction = given
    x, weight, target = map(graphs.value_of, tensors[:3])
    if (x.ndim, weight.ndim, target.ndim, x.dtype, target.dtype) != (2, 2, 1, weight.dtype, torch.int64):
        return None
    # Liger makes no gradient unless its input needs one.
    is_alike = x.dtype in _FLOATS and (x.requires_grad or not op.example[0].requires_grad)
    if not (is_alike and _is_large(x.shape[0], weight.shape[0]) and compiler.fuses_on(x.device)):
        return None

    def original(*given: torch.Tensor | None) -> Sequence[torch.Tensor]:
        return op.call(*(*given, *op.args[4:])[: len(op.args)])

    call = LinearCrossEntropy(original, _fusing(runner_of, tensors[0]), ignore_index, reduction == "mean")
    return dataclasses.replace(op, call=call, args=tuple(tensors))


def _is_large(rows: int | torch.SymInt, classes: int | torch.SymInt) -> bool:
    return isinstance(classes, int) and classes < 2**31 and (graphs.hint_of(rows) or 0) * classes >= _WORTH_IT


def _fusing(runner_of: Runner, like: Node) -> Fusing:
    """If the number of rows of `like` varies, one compilation serves any number."""
    rows = graphs.value_of(like).shape[0]

    @functools.cache
    def compiled(
        formula: Callable[..., Sequence[torch.fx.Proxy]], count: int | None, *columns: tuple[int, torch.dtype]
    ) -> Callable[..., Sequence[torch.Tensor]]:
        return runner_of(graphs.graph_of(formula, like, [((count or rows, width), dtype) for width, dtype in columns]))

    def run(formula: Callable[..., Sequence[torch.fx.Proxy]], *matrices: torch.Tensor) -> Sequence[torch.Tensor]:
        count = len(matrices[0]) if isinstance(rows, int) else None
        return compiled(formula, count, *((matrix.shape[1], matrix.dtype) for matrix in matrices))(*matrices)

    return run
