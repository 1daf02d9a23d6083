"""What happens when Thunder's interpreter meets a registered op: it becomes one line, to be planned later."""

from __future__ import annotations

import re
from typing import Any

from ..errors import UnsupportedCallError
from ..lowering.lowering import Lowering
from ..ops.invocation import Invocation, replace_tensors
from ..ops.operator import FunctionOperator, Operator
from ..upstream import compilation, interpreter, origins, proxies, steps, traces
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec, describe, leaves, tensors
from .call import Call, Treatment
from .guards import structure
from .planner import PLANNER


def make_treatment(op: Operator, lowering: Lowering, **options: Any) -> Treatment:
    short = op.target.__name__ if isinstance(op, FunctionOperator) else op.full_name
    name = re.sub(r"\W+", "_", short, flags=re.ASCII)
    symbol = steps.make_symbol(name, op.full_name, lambda *args, **kwargs: trace_call(treatment, args, kwargs))
    treatment = Treatment(op, symbol, lowering, **options)
    return treatment


def _invocation(treatment: Treatment, op: Operator, values: tuple[Any, ...], autocast: dict[str, Any]) -> Invocation:
    # A Function has no fake kernel, so its reference says what it returns.
    by_reference = treatment.reference_predicts or isinstance(treatment.op, FunctionOperator)
    predict = treatment.lowering.reference if by_reference else None
    return Invocation(op, describe(values), autocast, predict)


def trace_call(treatment: Treatment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not compilation.is_interpreting():
        raise UnsupportedCallError(f"The symbol of {treatment.op.full_name} can only be called under thunder.jit.")
    tracing = compilation.join(PLANNER)
    origins.follow(is_late=True)
    memo = tracing.memo
    interpreter.reserve_name(treatment.symbol.name)
    schema = treatment.op.schema
    values = tuple(
        # The dispatcher takes a tensor of one element for a number.
        traces.ltorch.item(value) if parameter.takes_number and isinstance(value, TensorProxy) else value
        for parameter, value in zip(schema.parameters, schema.bind(args, kwargs))
    )
    autocast = compilation.autocast_dtypes()
    op = treatment.op.as_called(args, kwargs)
    key = treatment, None if op is treatment.op else len(args), repr([structure(values), describe(values), autocast])
    if key not in memo:
        memo[key] = _invocation(treatment, op, values, autocast)
    invocation = memo[key]
    cast = [
        tensor if TensorSpec.of(tensor).dtype == spec.dtype else traces.ltorch.to(tensor, spec.dtype)
        for tensor, spec in zip(tensors(values), invocation.inputs)
    ]
    values = replace_tensors(describe(values), cast)
    output = Call(treatment, invocation, compilation.is_grad_enabled()).emit(*values)
    tracing.call_lines.append(steps.last_line())
    return invocation.result_from(leaves(output), values)


def dry_run(treatment: Treatment, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Tensors like the op's results, made by built-in ops. ThunderFX traces this to see whether it can keep a call."""
    invocation = _invocation(treatment, treatment.op, treatment.op.schema.bind(args, kwargs), {})
    made: list[Proxy] = [
        traces.ltorch.zeros(spec.shape, dtype=spec.dtype, device=spec.device) for spec in tensors(invocation.outputs)
    ]
    return tuple(made) or traces.ltorch.zeros((1,), device=proxies.tensors(args)[0].device if tensors(args) else "cpu")
