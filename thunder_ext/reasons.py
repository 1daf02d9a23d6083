"""Why something does not fuse, as data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    """`text` can follow "because". `remedy` is a sentence; a built-in op's reason may have none."""

    text: str
    remedy: str | None = None

    def __str__(self) -> str:
        return self.text


# Those that several passes give.
WRITE_TO_A_CLONE = "Write to a clone, or use a form of the op that returns its results."
REMOVE_THE_BREAK = "Remove that graph break, or move the call out of the loop or block that holds it."
DRAW_OUTSIDE = "Draw the random numbers outside the op, and pass them in."
CALL_IT_OUTSIDE = "Call the op outside that function or transform."
IS_A_SUBCLASS = Reason(
    "it takes a tensor subclass, such as a DTensor, or a tensor that is not dense",
    "Pass plain tensors, such as a DTensor's to_local().",
)
HAS_AN_EFFECT = Reason("it has a side effect", "Move the work that could fuse into an op of its own.")
RETURNS_A_VIEW = Reason(
    "it returns a view of an argument", "Take the view outside the op, with torch's own functions, which fuse."
)
HAS_AN_UNKNOWN_NUMBER = Reason(
    "it takes or returns a number that depends on the data",
    "Pass or return that number as a tensor with no dimensions.",
)
SHAPE_DEPENDS_ON_DATA = Reason(
    "the shape of its result depends on the data", "Have the op return a padded tensor and a count."
)


def called_inside(name: str) -> Reason:
    return Reason(f"it is called inside `{name}`", CALL_IT_OUTSIDE)
