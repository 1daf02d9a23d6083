"""A region's results as views of what its kernels write, or of its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from .passes.ordering import before_transposing, permutation_in
from .terms import Align, Argument, Reshape, Term
from .viewing import Viewing


class Results:
    def __init__(self, outputs: Sequence[Term]) -> None:
        self._results = [*map(_without_views, outputs)]
        # An argument's view is no kernel's work.
        self.computed = [*dict.fromkeys(term for term, _ in self._results if not isinstance(term, Argument))]
        self._views: dict[Term, tuple[Viewing, ...]] = dict.fromkeys(self.computed, ())
        self._positions: dict[Term, int] = {
            term: term.position for term, _ in self._results if isinstance(term, Argument)
        }
        self.is_turned = False

    def made_as(self, computed: Sequence[Term], old: Sequence[Term], new: Sequence[Term]) -> None:
        """They were to be made as `old`, and are now as `new`, which has the same elements in the same order."""
        for term, wanted, given in zip(computed, old, new):
            self._views[term] = (*Viewing.between(given, wanted), *self._views[term])

    def in_eagers_order(self, computed: Sequence[Term], split: Sequence[Term]) -> list[Term]:
        """What is computed from a transpose lies in memory as before it, unless it is to be reshaped."""
        self.made_as(computed, computed, split)
        reshaped = {term for term, views in self._results if any(view.dims is None for view in views)}
        outputs = [*split]
        for place, (term, (moved, dims)) in enumerate(zip(computed, before_transposing(split))):
            if dims and term not in reshaped:
                self._views[term] = (Viewing(split[place].shape, dims), *self._views[term])
                outputs[place], self.is_turned = moved, True
        return outputs

    def place(self, computed: Sequence[Term], positions: Sequence[int]) -> None:
        self._positions.update(zip(computed, positions))

    def sources(self) -> list[tuple[int, Sequence[Viewing]]]:
        """For each result, the position of a value and the views to take of it."""
        return [(self._positions[term], (*self._views.get(term, ()), *views)) for term, views in self._results]


def _without_views(term: Term) -> tuple[Term, tuple[Viewing, ...]]:
    """What `term` is a view of, and the steps from there. A reshape of a transpose is left for the kernel to write."""
    steps: tuple[Viewing, ...] = ()
    kept = None
    while isinstance(term, (Align, Reshape)):
        if kept is None and permutation_in(term) and any(step.dims is None for step in steps):
            kept = term, steps
        step = Viewing(term.shape, term.dims if isinstance(term, Align) else None)
        term, steps = term.operands[0], (step, *steps)
    return (term, steps) if kept is None or isinstance(term, Argument) else kept
