"""Making a lost fusion an error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from ..errors import CompilationError, OptionError, RegistrationError
from ..ops.operator import OpLike, Target, function_name, look_up
from ..reasons import Reason
from ..upstream import library
from ..upstream.library import OpOverloadPacket
from ..upstream.lines import is_region
from ..upstream.steps import BoundSymbol
from .call import Call, call_of

# What `require=` takes.
Required = bool | OpLike | Iterable[OpLike] | None


class Requirement:
    """The ops that have to fuse wherever they are called."""

    def __init__(
        self, ops: Required, is_optional: Callable[[Target | OpOverloadPacket], bool] = lambda op: False
    ) -> None:
        """True stands for every op but the optional ones."""
        self._everything, self._is_optional = ops is True, is_optional
        if isinstance(ops, bool) or ops is None:
            ops = ()
        # A packet can be iterated too.
        if isinstance(ops, (str, library.OpOverloadPacket)) or not isinstance(ops, Iterable):
            ops = [ops]
        try:
            self._targets = [look_up(op) for op in ops]
        except RegistrationError as error:
            raise OptionError(f"require=... takes True, an op or a list of ops. {error}") from None

    def __bool__(self) -> bool:
        return self._everything or bool(self._targets)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Requirement) and (self._everything, self._targets) == (
            other._everything,
            other._targets,
        )

    def covers(self, op: Target | OpOverloadPacket) -> bool:
        """For an overload, a Function class, or a packet whose overload is not known."""
        packet = getattr(op, "overloadpacket", op)
        return (self._everything and not self._is_optional(op)) or any(
            target is op or target is packet or getattr(target, "overloadpacket", None) is op
            for target in self._targets
        )

    def refuse(self, op: Target | OpOverloadPacket, source: str | None, reason: Reason) -> None:
        """Raise if `op`, of which a call will not fuse, is required."""
        if self.covers(op):
            name = function_name(op) if isinstance(op, type) else library.name_of(op)
            raise lost([f"{name} at {source} does not fuse: {reason}" if source else f"{name} does not fuse: {reason}"])

    def check(self, lines: Sequence[BoundSymbol]) -> None:
        """Raise for each required call of the final forward trace that runs outside nvFuser."""
        problems = []
        for call, in_region in _calls(lines, False):
            if self.covers(call.invocation.op.target):
                subject = call.subject
                if not (call.fuses and in_region):
                    problems.append(f"{subject} does not fuse: {call.reason or 'it was left out of every region'}")
                elif call.backward_reason is not None:
                    problems.append(f"The backward of {subject} does not fuse: {call.backward_reason}")
        if problems:
            raise lost(list(dict.fromkeys(problems)))


def _calls(lines: Sequence[BoundSymbol], in_region: bool) -> Iterator[tuple[Call, bool]]:
    for line in lines:
        if (call := call_of(line)) is not None:
            yield call, in_region
        else:
            yield from _calls(line.subsymbols, in_region or is_region(line))


def lost(
    problems: Sequence[str], remedy: str = "Remove the cause, or take the op out of `require`."
) -> CompilationError:
    listed = "".join(f"\n  {problem}" for problem in problems)
    return CompilationError(f"A fusion that `require` asks for is lost:{listed}\n{remedy}")
