"""Which op of the user's each line of a trace comes from. Thunder drops that when it differentiates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from thunder.core.symbol import BoundSymbol
from thunder.core.trace import get_tracectx
from thunder.extend import OperatorExecutor

from . import sizes


@dataclass(frozen=True, eq=False)
class Origin:
    """In the place of a line's `source_positions`, of which Thunder reads only `lineno`."""

    # The op's position among those that were traced.
    number: int
    lineno: int | None


def begin(origin: Origin, file: str | None) -> None:
    """The lines that are traced from now on come from this op."""
    get_tracectx().set_current_source_location(file, origin)


def end() -> None:
    get_tracectx().set_current_source_location(None, None)


def origin_of(line: BoundSymbol) -> Origin | None:
    for tag in line.tags:
        if isinstance(tag, Origin):
            return tag
    return line.source_positions if isinstance(line.source_positions, Origin) else None


def _nested(line: BoundSymbol) -> Iterator[BoundSymbol]:
    yield line
    # A region's lines come from many ops.
    for sub in () if line.sym.is_fusion else line.subsymbols:
        yield from _nested(sub)


class _Carrier(OperatorExecutor):
    """Autodiff and the executors' pass show each line to the first executor before they replace it.

    What replaces it inherits its tags, and what it is broken into is marked here.
    """

    def can_execute(self, line: BoundSymbol) -> bool:
        origin = origin_of(line)
        if (symbols := sizes.being_traced()) is not None:
            symbols.at_op = None if origin is None else origin.number
        if origin is not None and not all(origin in x.tags for x in (line, *line.subsymbols)):
            for inner in _nested(line):
                inner.tags = {tag for tag in inner.tags if not isinstance(tag, Origin)} | {origin}
        return False


CARRIER = _Carrier("thunder_ext.origins")
