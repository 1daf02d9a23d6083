"""What a function's code shows without being run: whether it reaches a Triton kernel, and the state around it."""

from __future__ import annotations

import contextlib
import dis
import functools
import importlib.util
import inspect
import os
import random
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import brief
from ..upstream import library, liger, triton
from . import caches
from .idioms import ATTRIBUTE_LOADS, codes, may_clean_up, stores_into, variable_named
from .refusal import StateChanged
from .snapshots import MISSING, Read, Snapshot, Unguardable, is_changeable, is_foreign, is_plain
from .watching import Line, stopping_at

_MOST_FUNCTIONS = 200
_FACTORIES = frozenset("empty zeros ones full arange tensor randn rand linspace eye".split())  # noqa: SIM905
_UNREPEATABLE = ("random", "numpy.random", "secrets", "time", "uuid")
_WORLD = ("os", "sys", "posix", "io", "_io", "pathlib", "datetime", "socket", "subprocess")
_UNSEEN_BUILTINS = ("open", "input", "globals", "eval", "exec")
_AROUND_A_CACHE = ("cache_clear", "__wrapped__")
_TORCH_SETTINGS: dict[str, Read] = {
    "are_deterministic_algorithms_enabled": torch.are_deterministic_algorithms_enabled,
    "get_float32_matmul_precision": torch.get_float32_matmul_precision,
    "is_initialized": lambda: torch.distributed.is_available() and torch.distributed.is_initialized(),
}


@dataclass
class Scan:
    launches: bool = False
    # Why it cannot be run on tensors without data, or be left out of later calls. It continues "the launcher ...".
    objection: str | None = None
    # The objections that hold only for a call that comes to their line.
    forbidden: dict[Line, str] = field(default_factory=dict)
    snapshot: Snapshot = field(default_factory=Snapshot)


@contextlib.contextmanager
def watching(*scans: Scan) -> Iterator[None]:
    """Around a run of the scanned code. Raises Refused, or StateChanged once the run has changed what it reads."""
    with stopping_at({line: objection for each in scans for line, objection in each.forbidden.items()}):
        yield
    _raise_if_changed(scans)
    for each in scans:
        each.snapshot.note_cached_results()
    # The results may show that more of the state matters.
    _raise_if_changed(scans)


def _raise_if_changed(scans: Iterable[Scan]) -> None:
    if not all(each.snapshot.holds() for each in scans):
        raise StateChanged


@dataclass
class _Findings(Scan):
    # By the id of a value that cannot be guarded: the lines that name it, and the objection to changing it.
    uses: dict[int, list[Line]] = field(default_factory=dict)
    changed: dict[int, str] = field(default_factory=dict)

    # Each line that takes an object as a whole, and the lines that may write to part of one through another name.
    taken: list[tuple[Line, str, object]] = field(default_factory=list)
    attribute_stores: dict[Line, str] = field(default_factory=dict)
    item_stores: dict[Line, str] = field(default_factory=dict)

    # The functions under an unbounded cache that are yet to be looked at, and the snapshots of the code around them.
    cached_code: list[object] = field(default_factory=list)
    outer_snapshots: list[Snapshot] = field(default_factory=list)

    def enter_cached_code(self) -> list[object]:
        self.outer_snapshots.append(outer := self.snapshot)
        self.snapshot = outer.of_cached_code = Snapshot()
        functions, self.cached_code = self.cached_code, []
        return functions

    def note_change(self, line: Line, value: object, objection: str) -> None:
        self.forbidden[line] = self.changed[id(value)] = objection

    def cannot_guard(self, line: Line, what: str) -> None:
        self.forbidden.setdefault(line, f"reads {what}, which cannot be guarded")

    def look_into_what_is_taken(self) -> Iterator[object]:
        while self.taken:
            line, name, value = self.taken.pop()
            try:
                if id(value) not in self.changed:  # Or else every line that names it is forbidden.
                    yield from self.snapshot.note_all_in(value)
            except Unguardable as error:
                self.cannot_guard(line, f"{error} through `{name}`")

    def finished(self, reached: Iterable[object]) -> Scan:
        # What a launcher keeps may decide whether it comes to the line that changes it.
        forbidden = {line: objection for key, objection in self.changed.items() for line in self.uses.get(key, ())}
        snapshots = [*self.outer_snapshots, self.snapshot]
        for line, name in self.item_stores.items():
            if any(name in snapshot.container_names for snapshot in snapshots):
                forbidden[line] = f"keeps something in `{name}`"
        for line, name in self.attribute_stores.items() if any(each.has_instances for each in snapshots) else ():
            forbidden[line] = f"sets the attribute `{name}` of an object that may outlive it"
        forbidden, objection = forbidden | self.forbidden, self.objection
        if forbidden and objection is None and any(map(may_clean_up, reached)):
            objection = next(iter(forbidden.values()))
        return Scan(self.launches, objection, forbidden, snapshots[0])


def scan(function: object) -> Scan:
    """It follows the names in the code, through globals, closures, modules and classes."""
    found = _Findings()
    seen: dict[int, object] = {}
    waiting = [function] if triton.is_imported() else []
    while waiting and len(seen) < _MOST_FUNCTIONS:
        if id(value := waiting.pop(0)) not in seen:
            seen[id(value)] = value
            found.launches |= triton.is_kernel(value)
            try:
                waiting += filter(_may_launch, _reached(value, found))
                waiting += filter(_may_launch, found.look_into_what_is_taken())
            except Exception as error:  # Some objects raise at any look.
                found.objection = f"uses an object that cannot be inspected ({brief(error)})"
        if not waiting and found.cached_code:
            waiting = found.enter_cached_code()
    if any(id(value) not in seen for value in (*waiting, *found.cached_code)):
        found.objection = f"reaches more than {_MOST_FUNCTIONS} functions, too many to look through"
    return found.finished(seen.values())


def _may_launch(value: object) -> bool:
    return triton.is_kernel(value) or (callable(value) and not isinstance(value, (type, types.BuiltinFunctionType)))


def _reached(value: Any, found: _Findings) -> Iterator[object]:
    if isinstance(value, library.CustomOpDef):
        yield library.cuda_kernel_of(library.overload_of(value))
    elif isinstance(value, library.OpOverloadPacket):
        yield from (getattr(value, name) for name in value.overloads())
    elif isinstance(value, library.OpOverload):
        yield library.cuda_kernel_of(value)
    elif isinstance(value, functools.partial):
        yield value.func
    elif isinstance(value, types.MethodType):
        yield value.__func__
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value, found)
    elif hasattr(type(value), "cache_clear") and isinstance(inner := value.__wrapped__, types.FunctionType):
        if _FACTORIES.intersection(inner.__code__.co_names):
            found.objection = f"keeps a tensor in the cache of `{inner.__name__}`"
        if is_own := not is_foreign(inner.__module__):
            found.snapshot.caches.append(value)
        if is_own and caches.table_of(value) is not None:
            found.cached_code.append(inner)
        else:
            yield inner


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _named_by(function: types.FunctionType, found: _Findings) -> Iterator[object]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
    if is_foreign(function.__globals__.get("__name__")):
        yield from map(_contents, cells.values())  # It may be a decorator's wrapper.
        return
    _note_defaults(function, found)
    for code in codes(function.__code__):
        instructions = [*dis.get_instructions(code)]
        # What the last instruction has loaded, if that is from outside the function.
        outer: _Outer | None = None
        starts, line = dict(dis.findlinestarts(code)), (code, code.co_firstlineno)
        for position, instruction in enumerate(instructions):
            line = code, starts.get(instruction.offset) or line[1]
            op, name = instruction.opname, instruction.argval
            is_outer = op.endswith("_GLOBAL") or (op.endswith("_DEREF") and name in cells)
            if is_outer and not op.startswith("LOAD"):
                old = function.__globals__.get(name) if op.endswith("_GLOBAL") else _contents(cells[name])
                found.note_change(line, old, f"changes the variable `{name}`")
            elif op == "STORE_ATTR" and outer is not None:
                old = outer.attribute(name).read()
                found.note_change(line, old, f"sets the attribute `{name}` of an object that outlives it")
            if isinstance(name, str) and name in _AROUND_A_CACHE:
                for snapshot in (*found.outer_snapshots, found.snapshot):
                    snapshot.cached_code_may_run = True
            if outer is None:
                _note_local_stores(instructions, position, line, found)
            _note_settings(instructions, position, line, found)
            if op == "IMPORT_NAME":
                _note_import(function, instructions, position, line, found)
            if op == "LOAD_GLOBAL":
                outer = _Outer(
                    (id(function.__globals__), name), functools.partial(function.__globals__.get, name, MISSING)
                )
            elif is_outer and op == "LOAD_DEREF":
                outer = _Outer((id(cells[name]),), functools.partial(_contents, cells[name]))
            elif op in ATTRIBUTE_LOADS and outer is not None:
                outer = outer.attribute(name)
            elif op != "EXTENDED_ARG":
                outer = None
            if outer is None or op == "EXTENDED_ARG":
                continue
            if (dispatcher := liger.dispatcher()) is not None and outer.read() is dispatcher:
                yield from _dispatched_by(code, found)
            else:
                yield from _looked_at(outer, name, instructions[position + 1 :], line, found)


def _note_defaults(function: types.FunctionType, found: _Findings) -> None:
    code = function.__code__
    defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
    defaults |= function.__kwdefaults__ or {}
    for name, value in defaults.items():
        if is_changeable(value):
            found.snapshot.container_names.add(name)
            found.snapshot.note((id(function), "default", name), functools.partial(defaults.get, name))
        if not is_plain(value):
            found.taken += [((code, number), name, value) for _, number in dis.findlinestarts(code) if number]


def _note_local_stores(instructions: Sequence[dis.Instruction], position: int, line: Line, found: _Findings) -> None:
    """A local variable may stand for an object from outside."""
    code, op, name = line[0], instructions[position].opname, instructions[position].argval
    if op in ("LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR") and stores_into(instructions[position + 1 :]):
        found.item_stores[line] = name
    elif op == "STORE_ATTR" and code.co_name not in ("__init__", "__post_init__"):
        contexts = ("ctx", *code.co_varnames[: code.co_name in ("forward", "setup_context", "backward")])
        if instructions[position - 1].argval not in contexts:
            found.attribute_stores[line] = name


def _note_settings(instructions: Sequence[dis.Instruction], position: int, line: Line, found: _Findings) -> None:
    op, name = instructions[position].opname, instructions[position].argval
    if op not in ("LOAD_GLOBAL", *ATTRIBUTE_LOADS):
        return
    if name in _TORCH_SETTINGS:
        found.snapshot.note(name, _TORCH_SETTINGS[name])
    elif op == "LOAD_GLOBAL" and name in _UNSEEN_BUILTINS:
        found.cannot_guard(line, f"through `{name}`")
    elif name in ("environ", "getenv"):
        if (variable := variable_named(instructions, position)) is None:
            found.cannot_guard(line, "the environment by a name that is not written out")
        else:
            found.snapshot.note(("environment", variable), functools.partial(os.environ.get, variable))


def _note_import(
    function: types.FunctionType, instructions: Sequence[dis.Instruction], position: int, line: Line, found: _Findings
) -> None:
    """For an import inside the function."""
    level, names = [each.argval for each in instructions[:position] if each.opname == "LOAD_CONST"][-2:]
    name = "." * level + instructions[position].argval
    name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
    if is_foreign(name) and name not in (*_UNREPEATABLE, *_WORLD):
        return
    module = found.snapshot.note(("module", name), functools.partial(sys.modules.get, name))
    if is_foreign(name) or not names or not all(each in getattr(module, "__dict__", ()) for each in names):
        found.cannot_guard(line, f"`{name}` by importing it")
        return
    for each in names:
        value = found.snapshot.note((id(module), each), functools.partial(vars(module).get, each))
        found.taken.append((line, each, value))


def _dispatched_by(code: types.CodeType, found: Scan) -> Iterator[object]:
    """Liger's dispatcher finds a launcher by its name, unless the user has chosen another implementation."""
    for name, launcher in liger.dispatched_by(code).items():
        found.snapshot.note((liger.DISPATCH, name), functools.partial(liger.setting, name))
        yield launcher


@dataclass(frozen=True)
class _Outer:
    """A global or a variable of an enclosing function, or an attribute of one."""

    key: tuple[object, ...]
    read: Read
    # Whether nothing about it needs noting: it is part of a library such as torch, or of an object taken as a whole.
    is_covered: bool = False

    def attribute(self, name: str) -> _Outer:
        owner = self.read()
        if self.is_covered or _is_library(owner) or not _is_stored(owner, name):
            return _Outer((*self.key, name), functools.partial(_attribute, self.read, name), is_covered=True)
        return _Outer((id(owner), name), functools.partial(getattr, owner, name, MISSING))


def _looked_at(
    outer: _Outer, name: str, following: Sequence[dis.Instruction], line: Line, found: _Findings
) -> Iterator[object]:
    value: Any = outer.read()
    following = [each for each in following if each.opname != "EXTENDED_ARG"]
    attribute = following[0].argval if following[0].opname in ATTRIBUTE_LOADS else None
    if is_changeable(value):
        if stores_into(following):
            found.note_change(line, value, f"keeps something in `{name}`")
        elif following[0].opname == "STORE_FAST":
            found.snapshot.container_names.add(following[0].argval)
        yield from value.values() if isinstance(value, dict) else value
    if {name, attribute} & {"environ", "getenv"} and any(value is each for each in (os, os.environ, os.getenv)):
        return
    if (source := _source_of(value)) in _UNREPEATABLE:
        found.forbidden[line] = f"uses `{source}`, which gives something else at each call"
    elif source in _WORLD:
        found.cannot_guard(line, f"through `{source}`")
    if not is_plain(value):
        found.uses.setdefault(id(value), []).append(line)
    if not outer.is_covered:
        found.snapshot.note(outer.key, outer.read)
        if not _is_library(value) and (attribute is None or not _is_stored(value, attribute)):
            found.taken.append((line, name, value))
    yield value


def _is_library(value: Any) -> bool:
    return issubclass(type(value), types.ModuleType) and is_foreign(value.__name__)


def _is_stored(owner: object, name: str) -> bool:
    """Whether the attribute is a plain entry, which gives no way to the rest of its owner."""
    if (entry := inspect.getattr_static(owner, name, MISSING)) is MISSING:
        return False
    if inspect.isfunction(inspect.getattr_static(type(owner), "__getattribute__")):
        return False
    if type(entry) is types.FunctionType:
        return issubclass(type(owner), (type, types.ModuleType))
    return type(entry) is staticmethod or type(owner) is types.ModuleType or not hasattr(type(entry), "__get__")


def _source_of(value: Any) -> str | None:
    """The name of a module, or of the module that a function is from."""
    if type(value) is types.ModuleType:
        return value.__name__
    if type(value) in (types.MethodType, types.BuiltinFunctionType) and isinstance(value.__self__, random.Random):
        return random.__name__
    return value.__module__ if type(value) in (types.FunctionType, types.BuiltinFunctionType) else None


def _attribute(read: Read, name: str) -> object:
    """Without running any code of the owner's."""
    owner = read()
    if type(owner).__module__ == "torch._ops":
        return getattr(owner, name, MISSING)
    value = inspect.getattr_static(owner, name, MISSING) if owner is not MISSING else owner
    return value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
