"""What the backend returns for one of Dynamo's graphs. Nothing is compiled before it is called, with real tensors."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import sympy
import torch
import torch.utils.checkpoint
from torch.fx import GraphModule, Node

from ... import progress, treatments
from ...errors import FallbackWarning
from ...lowering.lowering import Lowering
from ...ops.operator import Target, is_function_class
from ...reasons import Reason, called_inside
from ...runtime.compiled import Compiled
from ...treatments import Treatment
from ...upstream import dynamo, fakes, graphs, sizes, stack
from ...upstream.frames import Frame
from ...upstream.library import OpOverloadPacket
from . import log
from .attention import with_plain_attention
from .compiler import Compiler
from .cutting import VIEW_OUTSIDE, Stretch, Surroundings, cut, with_reasons
from .first_run import FirstRun
from .loss import with_large_chunks, with_lean_losses
from .ops import Amount, Listing, Modes, Op, examples_in, listing_of, storages_in
from .piece import Piece, TooManyTraces, structure_of
from .replay import Untraceable
from .schedule import Schedule, Stage, values_in
from .traceable import sorted_out

T = TypeVar("T")

_TOO_OFTEN = Reason(
    "it has been traced as often as the recompile limit allows",
    "Keep the call's layouts and plain arguments from changing.",
)
_HAS_TANGENTS = Reason("it is under forward-mode differentiation", "Nothing can fuse there. Use backward mode.")


class Graph:
    """`frame` is the compilation that it comes from. A checkpoint's graph shares the `pieces` of the one around it."""

    def __init__(
        self, module: GraphModule, compiler: Compiler, frame: Frame | None, pieces: dict[Hashable, Piece] | None = None
    ) -> None:
        self.module, self.compiler, self.frame = module, compiler, frame
        graphs.note_inputs(module, () if frame is None else frame.roots)
        self._pieces = {} if pieces is None else pieces
        # By grad mode, which Dynamo guards for all but a checkpoint's graph.
        self._schedules: dict[bool, Schedule] = {}
        self._edition = treatments.edition
        self._treatments: dict[Target, tuple[Treatment, Lowering] | None] = {}
        self._symbols: dict[sympy.Symbol, int] = {}

    def __call__(self, *args: object) -> object:
        visit = self.visit(args)
        if (call := log.current.call) is not None:
            call.visits.append(visit)
        return self.run(visit, args)

    def visit(self, args: Sequence[Any]) -> log.Visit:
        if self._edition != treatments.edition:
            self._follow_registrations()
        if (schedule := self._schedules.get(torch.is_grad_enabled())) is None:
            with progress.compiling(f"cutting a graph of {len(self.module.graph.nodes)} ops into layers"):
                schedule = self._schedules[torch.is_grad_enabled()] = self._schedule(Modes.current())
        values = {symbol: args[position] for symbol, position in self._symbols.items()}
        return log.Visit(self, schedule, tuple(map(id, args)), values)

    def run(self, visit: log.Visit, args: Sequence[object]) -> Any:
        outer, log.current.visit = log.current.visit, visit
        try:
            return visit.schedule.run(*args)
        finally:
            log.current.visit = outer

    def _treatment(self, target: Target) -> tuple[Treatment, Lowering] | None:
        find = self.compiler.find
        return None if is_function_class(target) and not find.knows(target) else (find(target), find(target).lowering)

    def _follow_registrations(self) -> None:
        self._edition = treatments.edition
        if changed := [target for target, known in self._treatments.items() if self._treatment(target) != known]:
            log.note_compilation(f"the registration of {treatments.operator_of(changed[0]).full_name} has changed")
            self._schedules.clear()
            self._pieces.clear()

    @stack.with_room
    def _schedule(self, entry: Modes) -> Schedule:
        listing = listing_of(self.module, entry)
        self._symbols = {symbol: listing.inputs.index(node) for symbol, node in listing.symbols.items()}
        followed = (op.custom for op in listing.ops if op.custom is not None and not self.compiler.keeps(op.custom))
        self._treatments = {target: self._treatment(target) for target in followed}
        ops = sorted_out(listing.ops, self.compiler.find, self.compiler.own_executors)
        ops = with_lean_losses(with_plain_attention(ops, listing), listing, self.compiler, self._runner_of)
        ops = with_large_chunks(ops, self.compiler, self._runner_of)
        stages = self.stages_of(ops, Surroundings(values_in(listing.outputs)), entry)
        stages = [*_givens(listing, stages), *stages]
        if listing.grad_at_end != entry.grad:
            stages.append(Stage(torch.set_grad_enabled, [listing.grad_at_end], {}, self.module.graph.output_node()))
        return self.arranged(listing, stages)

    def _runner_of(self, module: GraphModule) -> Callable[..., Sequence[torch.Tensor]]:
        """For a graph of thunder_ext's own making, which is no part of the call's log."""
        graph = Graph(module, self.compiler, None, self._pieces)
        return lambda *args: graph.run(graph.visit(args), args)

    def arranged(self, listing: Listing, stages: Sequence[Stage]) -> Schedule:
        return Schedule(listing.inputs, stages, listing.outputs)

    def stages_of(self, ops: Sequence[Op], around: Surroundings, entry: Modes) -> list[Stage]:
        stages = []
        for part in cut(ops, around):
            if isinstance(part, Stretch):
                stages.append(Stage(Site(self, part, entry), part.inputs, {}, [*part.outputs], part))
            else:
                stages.append(self._as_it_is(part, entry))
        return stages

    def _as_it_is(self, op: Op, entry: Modes) -> Stage:
        is_a_view = op.reason == VIEW_OUTSIDE
        if op.custom is not None and self._treatment(op.custom) is not None and op.reason is not None and not is_a_view:
            self.compiler.requirement.refuse(op.custom, op.source, op.reason)
        run, args, kwargs = op.call, op.args, op.kwargs
        if op.func is graphs.CHECKPOINT:
            body = getattr(self.module, args[0].target)
            run, args, kwargs = Checkpoint(Graph(body, self.compiler, self.frame, self._pieces), op), args[1:], {}
        elif graphs.is_higher_order(op.func):
            for target, node in self.custom_ops_inside(op):
                file, line = graphs.source_of(node)
                self.compiler.requirement.refuse(target, f"{file}:{line}", called_inside(op.name))
        elif op.modes.grad and any(x.requires_grad and fakes.is_view(x) for x in examples_in(op.destinations)):
            run = _on_current_views(run, [number for number, x in enumerate(args) if x in op.destinations])
        return Stage(run if op.modes == entry else in_modes(op.modes, run), args, kwargs, op.node, op)

    def custom_ops_inside(self, op: Op) -> list[tuple[Target | OpOverloadPacket, Node]]:
        """For a higher-order op."""
        held = [getattr(self.module, str(x.target)) for x in op.reads if isinstance(x, Node) and x.op == "get_attr"]
        nodes = [node for body in held if isinstance(body, GraphModule) for node in graphs.nodes_in(body)]
        return [(target, node) for node in nodes if (target := graphs.custom_op_of(node)) is not None]

    def piece_for(self, stretch: Stretch) -> Piece:
        if (structure := structure_of(stretch, self.compiler.find)) not in self._pieces:
            # A trace shows the source lines of its first stretch, which should be of the function that is looked at.
            key = structure, tuple(op.source for op in stretch.ops)
            self._pieces[structure] = self.compiler.pieces.setdefault(key, Piece(stretch, self.compiler))
        return self._pieces[structure]


def _givens(listing: Listing, stages: Sequence[Stage]) -> list[Stage]:
    """The stages that provide the graph's constants and sizes."""
    givens = []
    for value in values_in([*(stage.reads for stage in stages), listing.outputs]):
        if isinstance(value, Amount):
            symbols = sorted(value.expression.free_symbols, key=str)
            compute = sizes.function_of(value.expression, symbols)
            givens.append(Stage(compute, [tuple(map(listing.symbols.get, symbols))], {}, value))
        elif value in listing.constants:
            givens.append(Stage(functools.partial(listing.constants.get, value), [], {}, value))
    return givens


def _on_current_views(write: Callable[..., T], written: Sequence[int]) -> Callable[..., T]:
    """Torch takes a view for a leaf until an op has read it since its base gained a history. That op may be fused."""

    def run(*args: Any, **kwargs: object) -> T:
        for number in written:
            _ = args[number].grad_fn
        return write(*args, **kwargs)

    return run


def in_modes(modes: Modes, inner: Callable[..., T]) -> Callable[..., T]:
    def run(*args: object, **kwargs: object) -> T:
        inference = contextlib.nullcontext() if modes.inference is None else torch.inference_mode(modes.inference)
        with inference, torch.set_grad_enabled(modes.grad), fakes.autocast(dict(modes.autocast)):
            return inner(*args, **kwargs)

    vars(run)["inner"] = inner
    return run


class Site:
    """One stretch of one graph. Its piece is shared with all that are equal."""

    def __init__(self, graph: Graph, stretch: Stretch, entry: Modes) -> None:
        self.stretch, self.piece = stretch, graph.piece_for(stretch)
        self._graph, self._entry = graph, entry
        # What runs in its place for good, once some of its ops have turned out to be untraceable.
        self._parts: Schedule | None = None
        # What runs in its place for some arguments, by the reason.
        self._eager: dict[Reason, Schedule] = {}

    def __call__(self, *args: object) -> Sequence[torch.Tensor]:
        outcome, given = self.outcome_for(args)
        if (visit := log.current.visit) is not None:
            visit.outcomes[self] = outcome
        if type(outcome) is Schedule:
            return outcome.run(*given)
        return outcome(*given) if outcome.has_run else self._first_run(outcome, given, args)

    def _first_run(
        self, compiled: Compiled, given: Sequence[torch.Tensor], args: Sequence[object]
    ) -> Sequence[torch.Tensor]:
        first_run = FirstRun(self.stretch)
        while (results := first_run.attempt(compiled, given)) is None:
            self.piece.forget()
            outcome, given = self.outcome_for(args)
            if (visit := log.current.visit) is not None:
                visit.outcomes[self] = outcome
            if type(outcome) is Schedule:
                return outcome.run(*given)
            compiled = outcome
        return results

    def outcome_for(self, args: Sequence[object]) -> tuple[Compiled | Schedule, Sequence[Any]]:
        """A compiled trace or a schedule, and its arguments."""
        if fakes.has_tangents():
            return self.eagerly(_HAS_TANGENTS), args
        if self._parts is not None:
            return self._parts, args
        try:
            found, tensors = self.piece.compiled_for(args)
        except Untraceable as error:
            self._parts = self._with({self.stretch.ops[number]: reason for number, reason in error.reasons.items()})
            return self._parts, args
        except TooManyTraces as error:
            is_new = _TOO_OFTEN not in self._eager
            schedule = self.eagerly(_TOO_OFTEN)
            if is_new:
                warnings.warn(f"Some ops run eagerly, since {_TOO_OFTEN}: {error}.", FallbackWarning, 2)
            return schedule, args
        return (self.eagerly(found), args) if isinstance(found, Reason) else (found, tensors)

    def eagerly(self, reason: Reason) -> Schedule:
        if reason not in self._eager:
            self._eager[reason] = self._with(dict.fromkeys(self.stretch.ops, reason))
        return self._eager[reason]

    def _with(self, reasons: dict[Op, Reason]) -> Schedule:
        stretch = self.stretch
        around = Surroundings(stretch.outputs, storages_in([*stretch.overwritten]))
        stages = self._graph.stages_of(with_reasons(stretch.ops, reasons), around, self._entry)
        return Schedule(stretch.inputs, stages, [*stretch.outputs])


class Checkpoint:
    """Torch's own checkpoint around a compiled graph, so that what is saved and drawn again is as in eager."""

    def __init__(self, body: Graph, op: Op) -> None:
        self.body = body
        self._options: dict[str, Any] = {
            key: op.kwargs[key] for key in ("use_reentrant", "preserve_rng_state") if key in op.kwargs
        }
        self._options.setdefault("use_reentrant", False)
        if (context := graphs.checkpoint_context(body.module)) is not None:
            self._options["context_fn"] = context

    def __call__(self, *args: object) -> object:
        outer = log.current.visit

        @dynamo.uncompiled
        def run(*args: object) -> object:
            visit = self.body.visit(args)
            if outer is not None:
                outer.outcomes.setdefault(self, visit)
            return self.body.run(visit, args)

        return torch.utils.checkpoint.checkpoint(run, *args, **self._options) if torch.is_grad_enabled() else run(*args)
