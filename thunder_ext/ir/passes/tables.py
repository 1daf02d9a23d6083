"""Computing once a small tensor that is made from several others and then repeated, as a multimodal rope's angles are.

nvFuser narrows its loads in a kernel with many inputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..terms import Align, Argument, Elementwise, Slice, Term, in_order, rebuilt, sums_in

_FEWEST_SOURCES, _FEWEST_REPEATS = 3, 4
# On a smaller tensor, another kernel costs more than it saves.
_FEWEST_ELEMENTS = 2**18


def tables_apart(outputs: Sequence[Term], input_count: int) -> tuple[list[Term], list[Term]]:
    """The outputs of a first stage, if any, and the given ones with those as further inputs."""
    large = (x for x in in_order(outputs) if isinstance(x, Elementwise) and math.prod(x.shape) >= _FEWEST_ELEMENTS)
    pairs = ((term, _unaligned(operand)) for term in large for operand in term.operands)
    small = (x for term, x in pairs if math.prod(x.shape) * _FEWEST_REPEATS <= math.prod(term.shape))
    tables = [*filter(_is_a_table, dict.fromkeys(small))]
    held = {term: Argument.holding(term, input_count + place) for place, term in enumerate(tables)}
    return tables, rebuilt(outputs, lambda term, operands: held.get(term) or term.on(operands))


def _unaligned(term: Term) -> Term:
    while isinstance(term, Align):
        (term,) = term.operands
    return term


def _is_a_table(term: Term) -> bool:
    below = in_order([term], stop=lambda x: isinstance(x, Slice))
    sources = [x for x in below if isinstance(x, (Slice, Argument)) and math.prod(x.shape) >= math.prod(term.shape)]
    return isinstance(term, Elementwise) and len(sources) >= _FEWEST_SOURCES and not sums_in([term])
