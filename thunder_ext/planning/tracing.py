"""A call of a custom op as one line of a trace, to be planned later."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, TypedDict

import torch

from ..lowering.lowering import Lowering
from ..lowering.translation import Decline
from ..ops.invocation import Invocation, replace_tensors
from ..ops.operator import FunctionOperator, Operator
from ..upstream import compilation, steps, traces
from ..upstream.proxies import TensorProxy, TensorSpec, describe, leaves, map_leaves, tensors
from .call import Call, Treatment

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    fuse_backward: bool
    gate: Callable[[torch.device], Decline | None] | None
    reference_predicts: bool


def make_treatment(op: Operator, lowering: Lowering, **options: Unpack[_Options]) -> Treatment:
    short = op.target.__name__ if isinstance(op, FunctionOperator) else op.full_name
    name = re.sub(r"\W+", "_", short, flags=re.ASCII)
    # The variables of a trace are named `t0` and `t_weight`.
    name = f"op_{name}" if re.match(r"t[\d_]", name) else name
    symbol = steps.make_symbol(name, op.full_name, op.target.apply if isinstance(op, FunctionOperator) else op.target)
    return Treatment(op, symbol, lowering, **options)


def trace_call(
    treatment: Treatment,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    autocast: dict[str, torch.dtype],
    memo: dict[Hashable, Invocation],
) -> object:
    """Equal calls share their work through `memo`, which must not outlive the trace: user code may read any state."""
    schema = treatment.op.schema
    values = tuple(
        # The dispatcher takes a tensor of one element for a number.
        traces.ltorch.item(value) if parameter.takes_number and isinstance(value, TensorProxy) else value
        for parameter, value in zip(schema.parameters, schema.bind(args, kwargs))
    )
    op = treatment.op.as_called(args, kwargs)
    key = treatment, op.passed, repr([map_leaves(type, values), describe(values), autocast])
    if key not in memo:
        # A Function has no fake kernel, so its reference says what it returns.
        by_reference = treatment.reference_predicts or isinstance(op, FunctionOperator)
        memo[key] = Invocation(op, describe(values), autocast, treatment.lowering.predictor if by_reference else None)
    invocation = memo[key]
    cast = [
        tensor if TensorSpec.of(tensor).dtype == spec.dtype else traces.ltorch.to(tensor, spec.dtype)
        for tensor, spec in zip(tensors(values), invocation.inputs)
    ]
    values = replace_tensors(describe(values), cast)
    output = Call(treatment, invocation, compilation.is_grad_enabled()).emit(*values)
    return invocation.result_from(leaves(output), values)
