"""Sizes that vary from call to call, in a Thunder trace that is made once.

Thunder takes a `Size` for an int. While a trace is made, each question about one becomes a guard, as in Dynamo. While
the trace runs, it is the number that the call has bound to it.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import sympy
import torch
from thunder.core import baseutils
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

T = TypeVar("T")


class _State(threading.local):
    # What this thread is tracing, and the values of what it is running.
    tracing: Symbols | None = None
    binding: Binding | None = None


_state = _State()


class _Printer(PythonPrinter):
    def __init__(self, spellings: dict[sympy.Symbol, str]) -> None:
        super().__init__()
        self._spellings = spellings

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        return self._spellings[symbol]


def function_of(expression: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[[Sequence[int]], int]:
    """The expression as a function of the symbols' values."""
    source = _Printer({symbol: f"values[{n}]" for n, symbol in enumerate(symbols)}).doprint(expression)
    return eval(f"lambda values: {source}", dict(SYMPY_INTERP))


class Binding:
    """A value for each symbol. Inside its `with` block, this thread's sizes are these numbers."""

    def __init__(self, symbols: Symbols, values: tuple[int, ...]) -> None:
        self.symbols, self.values = symbols, values
        # What was worked out for these very numbers.
        self.memo: dict[Hashable, Any] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before, _state.binding = _state.binding, self
        try:
            yield
        finally:
            _state.binding = before

    def run(self, fn: Callable[..., T], *args: object) -> T:
        before, _state.binding = _state.binding, self
        try:
            return fn(*args)
        finally:
            _state.binding = before


class Symbols:
    """The symbols of one trace, each at least 2, and what the trace assumes of them."""

    def __init__(self) -> None:
        baseutils._printable_value_types[Size] = repr
        self.shape_env = ShapeEnv(duck_shape=False)
        self._symbols: list[sympy.Symbol] = []
        self._hints: list[int] = []
        self._sizes: dict[sympy.Expr, Size] = {}
        self._answers: dict[Hashable, object] = {}
        self._checks: list[Callable[[], bool]] = []
        # The op of the user's that Thunder is working on, by its position among those that are traced.
        self.at_op: int | None = None
        # The ops for which a size was taken as a plain number, which ties the trace to that number.
        self.fixed_by: list[int | None] = []

    def new(self, hint: int) -> Size:
        source = ConstantSource(f"size{len(self._symbols)}")
        symbol = self.shape_env.create_symbol(hint, source, DimDynamic.DYNAMIC)
        self._symbols.append(symbol)
        self._hints.append(hint)
        return self.size_of(self.shape_env.create_symintnode(symbol, hint=hint))

    def size_of(self, value: Any) -> Any:
        """A SymInt of these symbols as a Size, or as an int if it is one."""
        if not isinstance(value, torch.SymInt):
            return value
        expression = value.node.expr
        if expression.is_number:
            return int(expression)
        if not expression.free_symbols <= set(self._symbols):
            return value
        if expression not in self._sizes:
            self._sizes[expression] = Size(self, value, expression)
        return self._sizes[expression]

    @functools.cached_property
    def hints(self) -> Binding:
        """The sizes of the call that is traced."""
        return Binding(self, tuple(self._hints))

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        before, _state.tracing, _state.binding = (_state.tracing, _state.binding), self, None
        try:
            yield
        finally:
            _state.tracing, _state.binding = before

    def also_check(self, check: Callable[[], bool]) -> None:
        """The trace serves only the sizes under which `check()` holds."""
        self._checks.append(check)

    @property
    def guards(self) -> list[sympy.Basic]:
        deferred = (found.expr for each in self.shape_env.deferred_runtime_asserts.values() for found in each)
        everything = (*(found.expr for found in self.shape_env.guards), *deferred)
        return [guard for guard in everything if guard.free_symbols <= set(self._symbols)]

    @functools.cached_property
    def _tests(self) -> list[Callable[[Sequence[int]], int]]:
        return [function_of(guard, self._symbols) for guard in self.guards]

    def why_not(self, values: tuple[int, ...]) -> str:
        """For values that `bind` has refused."""
        if min(values) < 2:
            return "a size is 0 or 1"
        failed = (guard for guard, test in zip(self.guards, self._tests) if not test(values))
        if (guard := next(failed, None)) is None:
            return "a custom op stops or starts fusing"
        spellings = {symbol: f"size{n}" for n, symbol in enumerate(self._symbols)}
        now = ", ".join(f"{name} is {value}" for name, value in zip(spellings.values(), values))
        return f"they were traced for {_Printer(spellings).doprint(guard)}, and {now}"

    def values_from(self, pairs: Sequence[tuple[Size, int]]) -> tuple[int, ...]:
        """Each symbol's value, given those of some sizes, among which are all that `new` made or their negatives."""
        found = {abs(size.expression): abs(value) for size, value in reversed(pairs)}
        return tuple(found[symbol] for symbol in self._symbols)

    def bind(self, values: tuple[int, ...]) -> Binding | None:
        """Once the trace is complete. None if it does not hold for these values."""
        if values == self.hints.values:
            return self.hints
        if min(values) < 2 or not all(test(values) for test in self._tests):
            return None
        binding = Binding(self, values)
        return binding if all(map(binding.run, self._checks)) else None


def _arithmetic(fn: Callable[[Any, Any], object], *, reflected: bool = False, stays_whole: bool = True) -> Any:
    def method(self: Size, other: object) -> object:
        if not isinstance(other, (int, float, complex, torch.SymInt)):
            return NotImplemented
        owner = self.owner
        is_symbolic = _state.tracing is owner and _state.binding is None
        if not (is_symbolic and stays_whole and isinstance(other, (int, torch.SymInt))):
            operands: tuple[Any, Any] = int(self), int(other) if isinstance(other, (Size, torch.SymInt)) else other
            return fn(*reversed(operands) if reflected else operands)
        other = owner.size_of(other)
        key = fn, reflected, self.expression, other.expression if isinstance(other, Size) else other
        if key not in owner._answers:
            operands = self.symint, other.symint if isinstance(other, Size) else other
            answer = fn(*reversed(operands) if reflected else operands)
            owner._answers[key] = bool(answer) if isinstance(answer, torch.SymBool) else owner.size_of(answer)
        return owner._answers[key]

    return method


class Size:
    """It is no subclass of int, so nothing can read its value without a guard."""

    def __init__(self, owner: Symbols, symint: torch.SymInt, expression: sympy.Expr) -> None:
        self.owner, self.symint, self.expression = owner, symint, expression
        self._hash = hash(expression)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    @functools.cached_property
    def at(self) -> Callable[[Sequence[int]], int]:
        """Its value, given the symbols'."""
        return function_of(self.expression, self.owner._symbols)

    def __index__(self) -> int:
        if (binding := _state.binding) is not None and binding.symbols is self.owner:
            return self.at(binding.values)
        if _state.tracing is not self.owner:
            return self.at(self.owner.hints.values)
        if not self.symint.node.expr.is_number:
            self.owner.fixed_by.append(self.owner.at_op)
        return int(self.symint)

    __int__ = __trunc__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        if _state.binding is not None:
            return repr(int(self))
        spellings = {symbol: f"sizes[{n}]" for n, symbol in enumerate(self.owner._symbols)}
        return str(_Printer(spellings).doprint(self.expression))

    def negated(self) -> Size:
        return self.owner.size_of(-self.symint)

    def __neg__(self) -> Size | int:
        return self * -1

    def __abs__(self) -> Size | int:
        return self if self >= 0 else -self

    def __copy__(self, *memo: object) -> Size:
        return self

    # A proxy's `numel` is both a number and a method.
    __call__ = __deepcopy__ = __pos__ = __floor__ = __ceil__ = __copy__
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __truediv__ = _arithmetic(operator.truediv, stays_whole=False)
    __rtruediv__ = _arithmetic(operator.truediv, reflected=True, stays_whole=False)
    __pow__ = _arithmetic(operator.pow, stays_whole=False)
    __rpow__ = _arithmetic(operator.pow, reflected=True, stays_whole=False)


class _InSource:
    """What a trace's source calls `sizes`."""

    def __getitem__(self, number: int) -> int | torch.SymInt:
        if (binding := _state.binding) is not None:
            return binding.values[number]
        owner = _state.tracing
        assert owner is not None
        return owner._sizes[owner._symbols[number]].symint


# The names that a printed size may use.
SOURCE_NAMES = {**SYMPY_INTERP, "sizes": _InSource()}


def being_traced() -> Symbols | None:
    """The symbols of the trace that this thread is making, unless they are bound for the moment."""
    return _state.tracing if _state.binding is None else None


def current_binding() -> Binding | None:
    return _state.binding


def for_torch(value: object) -> Any:
    """A Size as a SymInt while tracing, and as an int otherwise. Anything else as it is."""
    if type(value) is not Size:
        return value
    return value.symint if being_traced() is value.owner else int(value)


def from_torch(value: object) -> Any:
    """A SymInt of the trace that is being made as a Size. Anything else as it is."""
    owner = _state.tracing
    if owner is None or not isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return value
    if isinstance(value, torch.SymInt):
        return owner.size_of(value)
    return float(value) if isinstance(value, torch.SymFloat) else bool(value)


def estimate(value: int) -> int:
    """A Size's value, or while tracing that of the traced call, with no guard. For choices that change only speed."""
    return value.at(value.owner.hints.values) if type(value) is Size and _state.binding is None else for_torch(value)
