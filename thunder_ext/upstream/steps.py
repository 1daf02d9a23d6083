"""Trace lines that carry their own implementation and gradient rule, so that no executor has to be listed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import thunder.torch as ltorch
from thunder.core import codeutils, prims
from thunder.core.prims import OpTags, get_grad, put_grad
from thunder.core.symbol import BoundSymbol, Symbol
from thunder.core.trace import get_tracectx
from thunder.core.transforms import register_grad
from thunder.extend import OperatorExecutor

from .proxies import Proxy, TensorProxy, fresh_like, leaves, map_leaves
from .traces import primitives

__all__ = ["BoundSymbol", "Symbol", "get_grad", "put_grad"]

_OWNER = OperatorExecutor("thunder_ext")


class Step:
    """What one trace line does. It travels as the line's `step=` keyword, which Thunder's passes all keep.

    Steps compare by identity, so Thunder never merges two of them.
    """

    # Nothing is moved across a barrier, nor merged with anything on its other side.
    barrier = False
    # The line is kept although nothing reads its outputs.
    effect = False
    # Replaying its kernels would not do its job, so it stays out of CUDA graphs.
    needs_python = False
    # It takes no argument, and returns the same object for as long as the Python state that it reads is the same.
    reads_state = False
    # The lines of the user's ops that it does in one, if it replaces several.
    stands_for: Sequence[BoundSymbol] = ()

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol
        self.description: str = symbol.name

    def run(self, *args: Any) -> object:
        raise NotImplementedError

    def new_outputs(self) -> object:
        """Fresh proxies for what `run` returns."""
        raise NotImplementedError

    def differentiate(self, *args: object) -> object:
        """Emit the line again, then its backward between `get_grad` and `put_grad`. By default there is none."""
        return self.emit(*args)

    def emit(self, *args: object) -> Any:
        """Append the line to the current trace, and return its outputs."""
        return Symbol.__call__(self.symbol, *args, step=self)

    def bind(self, *args: object, output: object) -> BoundSymbol:
        """The line, with the given proxies as its outputs."""
        return self.symbol.bind(*args, step=self, output=output)

    def __repr__(self) -> str:
        return f"<{self.symbol.name}>"


class Opaque(Step):
    """A Python function as a trace line, with outputs like the proxies `like`."""

    def __init__(
        self,
        name: str,
        run: Callable[..., object],
        like: object = None,
        *,
        barrier: bool = False,
        reads_state: bool = False,
    ) -> None:
        super().__init__(helper_symbol(name))
        self.run = run  # type: ignore[method-assign]
        self.barrier, self.reads_state = barrier, reads_state
        self._like = like

    def new_outputs(self) -> object:
        return map_leaves(fresh_like, self._like)


def step_of(bsym: BoundSymbol) -> Step | None:
    step = bsym.kwargs.get("step")
    return step if isinstance(step, Step) else None


class _Symbol(Symbol):
    """Called without a step, as a user calls it, the symbol calls its op."""

    op: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> object:
        if "step" in kwargs and isinstance(kwargs["step"], Step):
            return Symbol.__call__(self, *args, **kwargs)
        return self.op(*args, **kwargs)


def _run(*args: object, step: Step) -> object:
    return step.run(*args)


def _meta(*args: object, step: Step) -> object:
    return step.new_outputs()


def _differentiate(*args: object, step: Step) -> object:
    return step.differentiate(*args)


def _source(value: object) -> str:
    # Thunder's own printer loses the escapes of a string inside a list.
    if isinstance(value, list):
        return f"[{', '.join(map(_source, value))}]"
    return repr(value) if type(value) is str else codeutils.prettyprint(value)


def _print(bsym: BoundSymbol, outputs: object, args: Sequence[object], kwargs: dict[str, object]) -> str:
    call = f"{bsym.sym.name}({', '.join([*map(_source, args), 'step=' + _source(kwargs['step'])])})"
    if bsym.output is None:
        return call
    comment = f"  # {codeutils.prettyprint(outputs, with_type=True)}" if isinstance(bsym.output, Proxy) else ""
    return f"{codeutils.prettyprint(outputs, literals_as_underscores=True)} = {call}{comment}"


def make_symbol(name: str, identity: str, op: Callable[..., object] | None = None) -> Symbol:
    """A primitive whose lines run their step, unless nvFuser claims them.

    Every such name is bound to the same function, so two ops whose names print alike cannot be confused.
    """

    def attach(bsym: BoundSymbol) -> None:
        bsym._call_ctx = {name: _run}
        (bsym.tags.add if bsym.kwargs["step"].effect else bsym.tags.discard)(OpTags.DONT_DCE)

    symbol = _Symbol(
        name,
        _meta,
        id=f"thunder_ext.{identity}",
        is_prim=True,
        executor=_OWNER,
        python_printer=_print,
        _bind_postprocess=attach,
    )
    object.__setattr__(symbol, "op", op)
    register_grad(symbol.id, _differentiate)
    return symbol


@functools.cache
def helper_symbol(name: str) -> Symbol:
    return make_symbol(name, name)


def composite(name: str, forward: Callable[..., TensorProxy], backward: Callable[..., TensorProxy]) -> Symbol:
    """A symbol made of `forward`'s lines. `backward(grad, result, *args)` gives the gradient of the first argument."""
    symbol = Symbol(name, forward, id=f"thunder_ext.builtin.{name}", _module=ltorch)

    def differentiate(*args: object) -> TensorProxy:
        result = symbol(*args)
        put_grad(args[0], backward(get_grad(result), result, *args))
        return result

    register_grad(symbol.id, differentiate)
    return symbol


def mark_effect(bsym: BoundSymbol) -> BoundSymbol:
    bsym.kwargs["step"].effect = True
    bsym.tags.add(OpTags.DONT_DCE)
    return bsym


def is_effect(bsym: BoundSymbol) -> bool:
    return (step := step_of(bsym)) is not None and step.effect


def stays_in_order(line: BoundSymbol) -> bool:
    """Whether no line may be moved across it."""
    return any(step.barrier or step.effect for step in filter(None, map(step_of, primitives(line))))


def mark_costly(bsym: BoundSymbol) -> None:
    """Have the line's outputs saved for a later region, which would otherwise compute them again."""
    bsym.tags.add(OpTags.REDUCTION_OP)


def lines_since(count: int) -> list[BoundSymbol]:
    return list(get_tracectx().peek_scope()[count:])


def last_line() -> BoundSymbol:
    return get_tracectx().peek_scope()[-1]


_KEEP = Symbol(
    "copy_",
    lambda tokens, anchor: None,
    id="thunder_ext.keep_in_forward",
    is_prim=True,
    executor=_OWNER,
    tags=(OpTags.DONT_DCE, prims.OpTags.TORCH_COMPILE_COMPLIANT_CUSTOM_OP),
)


def keep_in_forward(tokens: object, anchor: Proxy) -> BoundSymbol:
    """A line that holds the producers of `tokens` in the forward. `anchor` is any input of the trace.

    Thunder moves into the backward whatever feeds no output, except a symbol named `copy_` that writes an input.
    The line cannot run: remove it once the trace is split.
    """
    return _KEEP.bind(list(leaves(tokens)), anchor, output=None)


def is_keep_in_forward(bsym: BoundSymbol) -> bool:
    return bsym.sym is _KEEP
