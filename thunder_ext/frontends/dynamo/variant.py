"""One trace of a stretch, and the arguments that it serves."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...errors import ThunderExtError, UnsupportedCallError, brief
from ...ops.layout import Layout
from ...planning import pipeline
from ...planning.building import build
from ...planning.epilogues import with_epilogues
from ...planning.few_rows import with_sums
from ...planning.habits import RunsAsItIs
from ...planning.memory import Place
from ...planning.products import LINEAR_GRADIENTS
from ...reasons import WRITE_TO_A_CLONE, Reason
from ...runtime.compiled import Compiled
from ...upstream import fakes, graphs, keeping_sizes, origins, passes, simulating, sizes, traces
from ...upstream.proxies import TensorSpec, leaves
from ...upstream.sizes import Size, Symbols
from .compiler import Compiler
from .cutting import Stretch
from .ops import Amount, Value
from .replay import Untraceable, replay

# In the place of a float that the trace takes as a tensor.
ANY_FLOAT = "any float"


@dataclass(frozen=True)
class Variant:
    compiled: Compiled
    # An outline for each tensor, each number, and which tensors share memory. A size that varies is a `Size`.
    pattern: Sequence[Any]
    symbols: Symbols | None

    def why_not(self, signature: Sequence[object]) -> str:
        """For a signature that differs only in sizes that vary."""
        assert self.symbols is not None
        varying = [pair for pair in zip(leaves(self.pattern), leaves(signature)) if type(pair[0]) is Size]
        values = self.symbols.values_from(varying)
        is_alike = all(own.at(values) == given for own, given in varying)
        return self.symbols.why_not(values) if is_alike else "a tensor has another layout"

    def serving(self, signature: Sequence[object]) -> Compiled | None:
        """What runs arguments of this signature, if the trace holds for them."""
        pairs = [*zip(leaves(self.pattern), leaves(signature))]
        if any(own != given for own, given in pairs if type(own) is not Size):
            return None
        if self.symbols is None:
            return self.compiled
        varying = [(own, given) for own, given in pairs if type(own) is Size]
        values = self.symbols.values_from(varying)
        if any(own.at(values) != given for own, given in varying) or (binding := self.symbols.bind(values)) is None:
            return None
        return self.compiled.at(binding)


def compile_variant(
    stretch: Stretch, args: Sequence[object], signature: Sequence[object], compiler: Compiler
) -> Variant:
    """Raises Untraceable if some of the ops have to run as they are."""
    symbols = Symbols()
    pattern, places = _with_symbols(stretch.inputs, args, signature, symbols)
    varies = any(type(leaf) is Size for leaf in leaves(pattern))

    if varies:
        keeping_sizes.install()

    def compile_it() -> Compiled:
        with symbols.tracing() if varies else contextlib.nullcontext(), simulating.no_host_scalars():
            return _compiled(stretch, pattern, places, compiler)

    executors = compiler.executors if compiler.has_own_rules else [LINEAR_GRADIENTS, *compiler.executors]
    return Variant(passes.compiling(executors, compiler.options, compile_it), pattern, symbols if varies else None)


def _with_symbols(
    inputs: Sequence[Value], args: Sequence[object], signature: Sequence[Any], symbols: Symbols
) -> tuple[list[object], list[Place]]:
    """The signature with a symbol for each size that varies for Dynamo, and where each tensor lies."""
    known: dict[Hashable, Size] = {}

    def size(name: Hashable, value: int) -> Any:
        # Zero and one broadcast and vanish in ways of their own.
        if isinstance(name, int) or abs(value) < 2:
            return value
        if name not in known:
            known[name] = symbols.new(abs(value))
        return known[name] if value > 0 else known[name].negated()

    pattern, places = [*signature], []
    for position, (value, arg) in enumerate(zip(inputs, args)):
        if isinstance(arg, torch.Tensor):
            assert isinstance(value, Node)
            names = [*map(graphs.expression_of, graphs.value_of(value).shape)]
            shape = tuple(map(size, names, arg.shape)) if len(names) == arg.ndim else tuple(arg.shape)
            layout = Layout.of(arg)
            if any(type(each) is Size for each in shape):
                with symbols.tracing():
                    layout = layout.resized(shape, lambda stride, least: size(object(), stride))
            pattern[position] = shape, layout.strides, *signature[position][2:]
            places.append(Place(fakes.storage_id(arg), layout, True))
        elif type(arg) is int:
            name = value.expression if isinstance(value, Amount) else graphs.expression_of(graphs.value_of(value))
            pattern[position] = size(name, arg)
    return pattern, places


def _compiled(stretch: Stretch, pattern: Sequence[object], places: Sequence[Place], compiler: Compiler) -> Compiled:
    with passes.new_trace() as trace:
        values = {value: _proxy(value, own, stretch, trace) for value, own in zip(stretch.inputs, pattern)}
        arguments = [
            proxy for proxy, own in zip(values.values(), pattern) if isinstance(own, tuple) or own == ANY_FLOAT
        ]
        passes.take_arguments(trace, arguments)
        replay(stretch.ops, values, compiler.find)
        passes.give_results(trace, [values[node] for node in stretch.outputs])
    passes.set_grad_enabled(True)
    with _blaming(lambda error: _writes_in(stretch, error)):
        planned = pipeline.plan(trace, inputs := {proxy.name: place for proxy, place in zip(arguments, places)})
    if not (compiler.has_own_rules or any(map(planned.flow.needs, arguments))):
        with traces.recording(trace, []):
            planned = dataclasses.replace(planned, trace=with_epilogues(with_sums(planned.trace, inputs)))
    with _blaming(lambda error: _culprits_in(stretch, planned.trace, error)):
        compiled = build(trace, planned, compiler.transforms, for_graphs=compiler.cuda_graphs)
    fixing = getattr(sizes.being_traced(), "fixed_by", ())
    if culprits := [number for number in fixing if number is not None and stretch.ops[number].custom is None]:
        raise Untraceable(dict.fromkeys(culprits, Reason("Thunder's gradient or implementation of it is for one size")))
    tensors = [*stretch.inputs[: len(places)], *[None] * (len(arguments) - len(places)), *stretch.outputs]
    overwritten = [position for position, node in enumerate(tensors) if node in stretch.overwritten]
    return dataclasses.replace(compiled, orders=stretch.orders, overwritten=overwritten)


def device_for_numbers(stretch: Stretch) -> torch.device:
    examples = (op.example for op in reversed(stretch.ops) if isinstance(op.example, torch.Tensor))
    return next((example.device for example in examples), torch.device("cpu"))


def _proxy(value: Value, own: object, stretch: Stretch, trace: traces.TraceCtx) -> Any:
    if isinstance(own, str):
        spec = TensorSpec((), torch.float64, device_for_numbers(stretch))
        return spec.proxy() if own == ANY_FLOAT else float.fromhex(own)
    if not isinstance(own, tuple):
        return own
    assert isinstance(value, Node)
    shape, _, dtype, device, requires_grad = own
    # The trace is Python source, and a user's name must stay a name in it.
    name = "t_" + re.sub(r"\W+", "_", graphs.name_of(value), flags=re.ASCII).strip("_")[-60:]
    options = {"requires_grad": requires_grad, "name": None if trace.has_name(name) else name}
    return TensorSpec(shape, dtype, device).proxy(**options)


@contextlib.contextmanager
def _blaming(reasons_for: Callable[[Exception], dict[int, Reason]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_the_users = isinstance(error, ThunderExtError) and not isinstance(error, UnsupportedCallError)
        if is_the_users or not (reasons := reasons_for(error)):
            raise
        raise Untraceable(reasons) from error


def _writes_in(stretch: Stretch, error: Exception) -> dict[int, Reason]:
    if isinstance(error, RunsAsItIs) and (origin := origins.origin_of(error.line)) is not None:
        return {origin.number: error.reason}
    why = Reason(f"a write near it cannot be traced: {error}", WRITE_TO_A_CLONE)
    return {number: why for number, op in enumerate(stretch.ops) if op.destinations}


def _culprits_in(stretch: Stretch, trace: traces.TraceCtx, error: Exception) -> dict[int, Reason]:
    """Thunder's passes do not say which op they have failed on. So each is tried alone."""
    builtins = {number for number, op in enumerate(stretch.ops) if op.custom is None}
    return dict.fromkeys(
        builtins & passes.origins_that_fail(trace) or builtins, Reason(f"Thunder cannot compile it ({brief(error)})")
    )
