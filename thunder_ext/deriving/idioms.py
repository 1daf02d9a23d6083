"""Patterns in a function's bytecode and source."""

from __future__ import annotations

import ast
import dis
import inspect
import textwrap
import types
from collections.abc import Iterator, Sequence

from .snapshots import is_foreign

ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORING = frozenset("append extend insert setdefault update add pop".split())  # noqa: SIM905


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def stores_into(following: Sequence[dis.Instruction]) -> bool:
    """Whether these instructions change the container that has just been loaded."""
    if following[0].opname in ATTRIBUTE_LOADS:
        return following[0].argval in _STORING
    above = 0
    for instruction in following:
        # `table[key] += 1` first copies the container and the key.
        if above == 1 and instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "COPY", "DUP_TOP_TWO"):
            return True
        above += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if above <= 0:
            return False
    return False


def variable_named(instructions: Sequence[dis.Instruction], position: int) -> str | None:
    """For `environ["A"]`, `environ.get("A", "0")`, `getenv("A")` and `"A" in environ`."""
    after = [each for each in instructions[position + 1 : position + 7] if each.opname not in ("PUSH_NULL", "PRECALL")]
    if after[0].opname == "CONTAINS_OP":
        given = [each for each in instructions[max(position - 2, 0) : position] if each.argval != "os"][-1:]
    else:
        after = after[after[0].opname in ATTRIBUTE_LOADS and after[0].argval == "get" :]
        end = next((n for n, each in enumerate(after) if each.opname.startswith(("CALL", "BINARY_SUBSCR"))), 0)
        given = after[:end]
    is_written_out = given and all(each.opname == "LOAD_CONST" and not each.is_jump_target for each in given)
    return given[0].argval if is_written_out and isinstance(given[0].argval, str) else None


def may_clean_up(function: object) -> bool:
    """Whether some of its code may run after it was stopped, when nothing watches its lines any more."""
    if not isinstance(function, types.FunctionType) or is_foreign(function.__globals__.get("__name__")):
        return False
    if function.__code__.co_name == "<lambda>":
        return False
    try:
        nodes = [*ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))]
    except (OSError, SyntaxError):
        return True
    return "BaseException" in function.__code__.co_names or any(
        node.type is None if isinstance(node, ast.ExceptHandler) else getattr(node, "finalbody", None) for node in nodes
    )
