"""Reading, rewriting and running pieces of a Thunder trace."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import thunder
import thunder.torch as ltorch
import torch
from thunder.common import transform_to_torch_types
from thunder.core import prims
from thunder.core.codeutils import SigInfo
from thunder.core.langctxs import Languages, langctx
from thunder.core.prims import OpTags, PrimIDs
from thunder.core.proxies import CollectionProxy, variableify
from thunder.core.pytree import tree_map
from thunder.core.symbol import BoundSymbol, BoundSymbolTag, Symbol, has_tags
from thunder.core.trace import TraceCtx, TraceProvenance, TraceTag, from_trace, get_tracectx, tracectx
from thunder.core.update_aliases import _is_view_creation_op
from thunder.executors import passes, torchex
from thunder.extend import TemporaryExecutor, get_always_executors
from thunder.transforms.autodiff import grad_transform_on_trace

from .proxies import Proxy, TensorProxy, TensorSpec, mark_detached
from .sizes import SOURCE_NAMES
from .threads import without_autocast

__all__ = ["TraceCtx", "ltorch", "prims"]

T = TypeVar("T")


def with_lines(trace: TraceCtx, lines: Sequence[BoundSymbol], note: str) -> TraceCtx:
    result = from_trace(trace)
    result.bound_symbols = list(lines)
    result.set_provenance(TraceProvenance(note))
    return result


def for_reading(name: str, lines: Sequence[BoundSymbol], note: str) -> TraceCtx:
    """A trace that is never run."""
    trace = TraceCtx()
    trace._siginfo, trace.args, trace.kwargs = SigInfo(name), (), {}
    return with_lines(trace, [*lines, prims.python_return.bind((), output=None)], note)


def comment(text: str) -> BoundSymbol:
    return prims.comment.bind(" ".join(text.split()), output=None)


@contextlib.contextmanager
def recording(trace: TraceCtx, lines: list[BoundSymbol]) -> Iterator[None]:
    """Append to `lines` whatever is traced inside, with proxies named after those of `trace`."""
    with tracectx(trace), langctx(Languages.TORCH), without_autocast():
        trace.push_scope(lines)
        try:
            yield
        finally:
            trace.pop_scope()


def locate(origin: BoundSymbol) -> None:
    """Give the lines traced from now on the source location of `origin`."""
    get_tracectx().set_current_source_location(origin.source_filename, origin.source_positions)


def located_at(origin: BoundSymbol, bsym: BoundSymbol) -> BoundSymbol:
    return bsym.from_bsym(source_filename=origin.source_filename, source_positions=origin.source_positions)


def location(bsym: BoundSymbol) -> str | None:
    line = getattr(bsym.source_positions, "lineno", bsym.source_positions)
    return f"{bsym.source_filename}:{line}" if bsym.source_filename and line else None


def scratch(fn: Callable[[], T]) -> tuple[T, list[BoundSymbol]]:
    """Trace `fn` apart from any compilation under way. Returns its result and its lines."""

    @thunder._with_cache_info_ctx
    def run() -> tuple[T, list[BoundSymbol]]:
        thunder._get_cache_info().update(
            default_dtype=torch.get_default_dtype(), default_device=torch.get_default_device()
        )
        with tracectx(trace := TraceCtx()), langctx(Languages.TORCH):
            return fn(), trace.bound_symbols

    return contextvars.Context().run(run)


def thunder_function(torch_function: object) -> Callable[..., object] | None:
    return ltorch._torch_to_thunder_function_map.get(torch_function)


def swap_inputs(bsym: BoundSymbol, replacements: dict[str, Proxy]) -> BoundSymbol:
    """The line reading `replacements[name]` wherever it read the proxy of that name."""
    swaps = {variableify(p): replacements[p.name] for p in bsym.flat_proxy_args if p.name in replacements}
    swaps = {old: new for old, new in swaps.items() if old.proxy.name != new.name}
    if any(variableify(new) in swaps for new in swaps.values()):
        # Thunder would go on to swap what it has swapped in.
        between = {old: old.proxy.replace_name(None) for old in swaps}
        bsym = bsym.from_bsym_swap_proxies(between, skip_output=True)
        swaps = {variableify(between[old]): new for old, new in swaps.items()}
    return bsym.from_bsym_swap_proxies(swaps, skip_output=True)


def with_output(bsym: BoundSymbol, old: Proxy, new: Proxy) -> BoundSymbol:
    return bsym.from_bsym_swap_proxies({variableify(old): new})


def tensor_inputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [p for p in bsym.flat_proxy_args if isinstance(p, TensorProxy)]


def tensor_outputs(bsym: BoundSymbol) -> list[TensorProxy]:
    return [p for p in bsym.flat_proxy_outs if isinstance(p, TensorProxy)]


def unique(proxies: Sequence[Proxy]) -> list[Proxy]:
    return list({proxy.name: proxy for proxy in proxies}.values())


def primitives(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
    if not bsym.subsymbols:
        yield bsym
    for sub in bsym.subsymbols:
        yield from primitives(sub)


def has_own_backward(bsym: BoundSymbol) -> bool:
    """Whether this is an autograd.Function that Thunder has traced, whose gradient is not that of its lines."""
    return isinstance(bsym.sym.executor, TemporaryExecutor) and bool(bsym.subsymbols)


def is_input(bsym: BoundSymbol) -> bool:
    return bsym.sym.id is PrimIDs.UNPACK_TRIVIAL


def is_return(bsym: BoundSymbol) -> bool:
    return bsym.sym.id is PrimIDs.RETURN


def is_delete(bsym: BoundSymbol) -> bool:
    return bsym.sym.id is PrimIDs.DEL


def is_copy(bsym: BoundSymbol) -> bool:
    """Whether this is the primitive `copy_(value, destination)`, to which every built-in write comes down."""
    return bsym.sym.id is PrimIDs.COPY_


def is_left_to_torch(bsym: BoundSymbol) -> bool:
    """Whether Thunder has no formula for it, and would call torch's op once more for its gradient."""
    return any(has_tags(leaf, {OpTags.AUTO_REGISTERED}) for leaf in _nested(bsym))


def is_random(bsym: BoundSymbol) -> bool:
    return has_tags(bsym, {OpTags.RANDOM_OP})


def is_backward(bsym: BoundSymbol) -> bool:
    return BoundSymbolTag.BACKWARD in bsym.tags


def is_backward_trace(trace: TraceCtx) -> bool:
    return TraceTag.BACKWARD in trace.tags


def stops_gradient(bsym: BoundSymbol) -> bool:
    return bsym.sym.name in ("detach", "stop_gradient", "data")


def may_be_view(bsym: BoundSymbol) -> bool:
    return bool(_is_view_creation_op(bsym)) or stops_gradient(bsym)


def is_pure_torch(bsym: BoundSymbol) -> bool:
    """Whether the line only calls torch's tensor functions: no collective, no opaque function of the user's."""
    return all(
        isinstance(leaf.sym.id, PrimIDs) or getattr(leaf.sym.module, "__name__", "") == ltorch.__name__
        for leaf in primitives(bsym)
    )


def returned(bsym: BoundSymbol) -> list[Proxy]:
    """What a return line gives to the user. It lists the trace's inputs too, for autograd."""
    return [p for p in bsym.args[0]["output"] if isinstance(p, Proxy)]


def returning(bsym: BoundSymbol, replacements: dict[str, Proxy]) -> BoundSymbol:
    return returning_each(bsym, lambda proxy: replacements.get(proxy.name, proxy))


def returning_each(bsym: BoundSymbol, replace: Callable[[Proxy], Proxy]) -> BoundSymbol:
    output = tuple(replace(p) if isinstance(p, Proxy) else p for p in bsym.args[0]["output"])
    return bsym.from_bsym(args=({**bsym.args[0], "output": output},))


def piece(
    lines: Sequence[BoundSymbol], inputs: Sequence[Proxy], outputs: Sequence[Proxy] | None, of: TraceCtx | None = None
) -> TraceCtx:
    """A trace of its own around some lines. With `outputs` None, they end in a return already."""
    trace = TraceCtx() if of is None else from_trace(of)
    if of is None:
        nested = [sub for line in lines for sub in _nested(line)]
        trace.names.update(p.name for b in nested for p in (*b.flat_proxy_args, *b.flat_proxy_outs))
        trace._siginfo = SigInfo("unfused")
        trace._siginfo.args = [(p.name, None) for p in inputs]
        trace.args, trace.kwargs = tuple(inputs), {}
    trace.bound_symbols = [*(prims.unpack_trivial.bind(p, name=p.name, output=p) for p in inputs), *lines]
    if outputs is not None:
        trace.bound_symbols.append(prims.python_return.bind(tuple(outputs), output=None))
    return trace


def _nested(bsym: BoundSymbol) -> Iterator[BoundSymbol]:
    yield bsym
    for sub in bsym.subsymbols:
        yield from _nested(sub)


def unfused(
    lines: Sequence[BoundSymbol], inputs: Sequence[Proxy], outputs: Sequence[Proxy | None]
) -> Callable[..., Any]:
    """A function from the inputs' values to a tuple of the outputs', which runs the lines one by one in torch."""

    def build() -> Callable[..., object]:
        trace = passes.transform_for_execution(piece(lines, inputs, outputs), get_always_executors())
        trace.bound_symbols = [*map(with_tensor_first, trace.bound_symbols)]
        return callable_of(passes.del_last_used(trace))

    return scratch(build)[0]


def with_tensor_first(bsym: BoundSymbol) -> BoundSymbol:
    """Thunder would run `0 > x` as `torch.gt(0, x)`, which torch refuses."""
    is_refused = bsym.sym is torchex.gt and not isinstance(bsym.args[0], TensorProxy)
    return bsym.from_bsym(sym=torchex.lt, args=bsym.args[::-1]) if is_refused else bsym


def is_torchs_linear(line: BoundSymbol) -> bool:
    """For a line of a trace whose executors have been chosen."""
    return line.sym is torchex.linear


def callable_of(trace: TraceCtx) -> Callable[..., Any]:
    """The trace as a function that leaves torch's modes as they are."""
    function = transform_to_torch_types(trace).python_callable(include_decorators=False)
    function.__globals__.update(SOURCE_NAMES | function.__globals__)
    return function


def with_deletes(trace: TraceCtx) -> TraceCtx:
    """The trace with each `del` where it now belongs."""
    return passes.del_last_used(trace)


def backward_arguments(backward: TraceCtx) -> list[Proxy] | None:
    """The two lists that a backward is given, if it reads neither. Thunder still asserts that it has emptied them."""
    names = ("saved_for_backward", "cotangents")
    if any(proxy.name in names for line in backward.bound_symbols for proxy in line.flat_proxy_args):
        return None
    return scratch(lambda: [CollectionProxy([], name=name) for name in names])[0]


def draws_random_numbers(bsym: BoundSymbol) -> bool:
    untagged = (PrimIDs.RANDN, PrimIDs.RANDINT)
    return any(is_random(leaf) or leaf.sym.id in untagged for leaf in primitives(bsym))


def line_count() -> int:
    return len(get_tracectx().peek_scope())


def detached(tensor: TensorProxy) -> TensorProxy:
    """The same value with no gradient, by a line that nvFuser takes."""
    result = prims.shallow_copy(tensor)
    mark_detached(result)
    return result


# Under that name, by which the planner knows it for a view.
detach = Symbol("detach", detached, id="thunder_ext.builtin.detach", _module=ltorch)


def _joint(
    fn: Callable[[list[TensorProxy]], Sequence[TensorProxy]], specs: Sequence[TensorSpec], wanted: Sequence[int]
) -> list[BoundSymbol]:
    """Inside `scratch`: the forward and the backward of `fn(inputs)`, which returns a list of tensors."""
    trace = get_tracectx()
    inputs = [TensorProxy(like=spec.proxy(), requires_grad=n in wanted) for n, spec in enumerate(specs)]
    for proxy in inputs:
        prims.unpack_trivial(proxy, name=proxy.name)
    trace.args, trace.kwargs = tuple(inputs), {}
    prims.python_return({"output": tuple(map(prims.shallow_copy, fn(inputs))), "flat_args": inputs})
    return list(grad_transform_on_trace(trace).bound_symbols)


def gradient_lines(
    fn: Callable[[list[TensorProxy]], Sequence[TensorProxy]], specs: Sequence[TensorSpec], wanted: Sequence[int]
) -> list[BoundSymbol]:
    """What Thunder computes in the backward of `fn(inputs)`."""
    joint, _ = scratch(lambda: _joint(fn, specs, wanted))
    return [line for line in joint if is_backward(line) and line.sym is not prims.get_grad]


def with_gradient(
    fn: Callable[[list[TensorProxy]], Sequence[TensorProxy]],
    specs: Sequence[TensorSpec],
    wanted: Sequence[int],
    differentiable: Sequence[int],
) -> tuple[list[BoundSymbol], list[Proxy], list[Proxy | None]]:
    """Lines, their arguments and their results: from the inputs, the outputs and some cotangents to the gradients."""

    def trace() -> tuple[list[BoundSymbol], list[Proxy], list[Proxy | None]]:
        *lines, last = _joint(fn, specs, wanted)
        outputs, grads = last.args[0]["fw_flat_out"], last.args[0]["output"]
        cotangents = {line.args[0].name: line.output for line in lines if line.sym is prims.get_grad}
        spare = [TensorProxy(f"unread{number}", like=y) for number, y in enumerate([*outputs, *outputs])]
        given = [cotangents.get(outputs[n].name, spare[len(outputs) + n]) for n in differentiable]
        body = [line for line in lines if line.sym is not prims.get_grad and not is_input(line)]
        return body, [*get_tracectx().args, *spare[: len(outputs)], *given], [grads[n] for n in wanted]

    return scratch(trace)[0]


def with_values(tree: object, values: Mapping[str, object]) -> Any:
    """A line's arguments with each proxy's value in its place."""
    return tree_map(lambda leaf: values[leaf.name] if isinstance(leaf, Proxy) else leaf, tree)


def as_reshape(bsym: BoundSymbol) -> BoundSymbol:
    """`view` as `reshape`, which takes any layout; any other line as it is."""
    is_view = bsym.sym is ltorch.view and all(leaf.sym is not prims.bitcast for leaf in primitives(bsym))
    return bsym.from_bsym(sym=ltorch.reshape) if is_view else bsym
