"""A final trace as the places where work is done: nvFuser's regions, and single lines on other executors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..upstream import lines, nvfuser, steps
from ..upstream.steps import BoundSymbol


@dataclass(frozen=True, eq=False)
class Place:
    # A region's name, or an executor's.
    name: str
    line: BoundSymbol
    is_region: bool
    # The lines that come from the user's ops: a fusion's own, or the one line.
    members: Sequence[BoundSymbol]


def places_of(trace_lines: Sequence[BoundSymbol], names: Mapping[str, str]) -> Iterator[Place]:
    for line in trace_lines:
        if lines.is_region(line):
            yield Place(names.get(line.sym.name, line.sym.name), line, True, line.subsymbols)
        elif _is_wrapper(line):
            yield from places_of(line.subsymbols, names)
        elif not lines.is_plumbing(line):
            # Our own lines run the original op, or a write, through torch.
            if (step := steps.step_of(line)) is not None:
                yield Place("torch", line, False, step.stands_for or [line])
            else:
                yield Place(lines.executor_name(line), line, False, line.subsymbols if line.sym.is_fusion else [line])


def _is_wrapper(line: BoundSymbol) -> bool:
    """A CUDA graph's line holds lines that have their executors already, and whole regions."""
    return bool(line.sym.is_fusion) and not isinstance(line.sym.executor, nvfuser.FusionExecutor)
