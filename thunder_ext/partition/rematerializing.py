"""Computing a tensor again in a fused backward, where that is cheaper than saving it.

Thunder weighs tensors by their dtype alone. So it writes out `x + bias` for the backward, to avoid reading `bias`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir.graph import MATRIX_PRODUCTS, RANDOM
from ..ir.program import LARGE
from ..upstream import compilation, nvfuser, steps, traces
from ..upstream.lines import is_region
from ..upstream.proxies import Proxy, fresh_like, tensors
from ..upstream.steps import BoundSymbol
from .costs import byte_count

# What a bias or a scale may add to the memory that is saved.
_SLACK = 1 / 8


def recompute_cheaply() -> None:
    """While compiling: run the pass on this one function, after its fusion."""
    others = [ex for ex in compilation.executors() if not isinstance(getattr(ex, "inner", ex), _Pass)]
    compilation.set_executors([*others, _Pass("thunder_ext.recompute")])


class _Pass(nvfuser.FusionExecutor):
    def fusion_pass(self, trace: traces.TraceCtx) -> traces.TraceCtx:
        lines = list(trace.bound_symbols)
        start = next((index for index, line in enumerate(lines) if line.sym is steps.get_grad), 0)
        readers: dict[str, set[int]] = {}
        for index, line in enumerate(lines):
            for proxy in line.flat_proxy_args:
                readers.setdefault(proxy.name, set()).add(index)
        for index in (index for index in range(start) if is_region(lines[index])):
            for tensor in tensors(lines[index].output):
                places = readers.get(tensor.name, ())
                if len(lines[index].output) == 1 or not all(i > start and is_region(lines[i]) for i in places):
                    continue
                recipe, sources = _recipe(lines[index], tensor)
                unsaved = [p for p in sources if not any(start < i < len(lines) - 1 for i in readers.get(p.name, ()))]
                if not _is_worthwhile(tensor, recipe, sources, unsaved):
                    continue
                kept = [output for output in lines[index].output if output.name != tensor.name]
                lines[index] = nvfuser.fused_again(lines[index], lines[index].args, lines[index].subsymbols, kept)
                for place in places:
                    lines[place] = _with_recipe(lines[place], recipe, sources)
                for source in sources:
                    readers.setdefault(source.name, set()).update(places)
        changed = any(new is not old for new, old in zip(lines, trace.bound_symbols))
        return traces.with_lines(trace, lines, "Cheap tensors recomputed by thunder_ext") if changed else trace


def without_saved_operands(joint: traces.TraceCtx, may_wait: Callable[[BoundSymbol], bool]) -> traces.TraceCtx:
    """After fusion. A line that `may_wait` gets a large operand from the backward region that reads its sources anyway.

    That costs one write. A gated activation's result is a quarter of all that a layer would save.
    """
    lines = [*joint.bound_symbols]
    for line in filter(may_wait, joint.bound_symbols):
        with traces.recording(joint, []):
            lines = _with_operand_made_again(lines, line) or lines
    changed = any(new is not old for new, old in zip(lines, joint.bound_symbols))
    return traces.with_lines(joint, lines, "Operands recomputed by thunder_ext") if changed else joint


def _with_operand_made_again(lines: Sequence[BoundSymbol], reader: BoundSymbol) -> list[BoundSymbol] | None:
    operand, place = reader.args[-1], next(index for index, line in enumerate(lines) if line is reader)
    maker = next((line for line in lines if is_region(line) and operand.name in _names(line.output)), None)
    readers = [line for line in lines if traces.is_backward(line) and operand.name in _names(line.flat_proxy_args)]
    if maker is None or traces.is_backward(maker) or len(readers) != 1 or byte_count([operand]) < 2 * LARGE:
        return None
    recipe, sources = _recipe(maker, operand)
    if not recipe or not all(map(_can_be_repeated, recipe)) or any(map(_is_a_costly_op, recipe)):
        return None
    for index, line in enumerate(lines[place + 1 :], place + 1):
        read = _names(line.flat_proxy_args)
        if read & _names(reader.flat_proxy_outs) or steps.stays_in_order(line):
            break
        if is_region(line) and _names(sources) <= read:
            again = fresh_like(operand)
            line = _with_recipe(line, [*recipe[:-1], traces.with_output(recipe[-1], operand, again)], sources, again)
            waiting = traces.swap_inputs(reader, {operand.name: again})
            return [*lines[:place], *lines[place + 1 : index], line, waiting, *lines[index + 1 :]]
    return None


def _names(proxies: Sequence[Proxy]) -> set[str]:
    return {proxy.name for proxy in proxies}


def _can_be_repeated(line: BoundSymbol) -> bool:
    if (lowered := getattr(steps.step_of(line), "lowered", None)) is None:
        return nvfuser.is_cheap(line)
    return not lowered.graph.uses(RANDOM | MATRIX_PRODUCTS)


def _is_a_costly_op(line: BoundSymbol) -> bool:
    lowered = getattr(steps.step_of(line), "lowered", None)
    return lowered is not None and lowered.is_costly


def _recipe(region: BoundSymbol, tensor: Proxy) -> tuple[list[BoundSymbol], list[Proxy]]:
    """The region's lines that make `tensor` from values that are in memory anyway, and those values."""
    stored = {proxy.name for proxy in (*region.args, *region.output)} - {tensor.name}
    wanted = {tensor.name}
    recipe: list[BoundSymbol] = []
    for line in reversed(region.subsymbols):
        if any(proxy.name in wanted - stored for proxy in line.flat_proxy_outs):
            recipe.insert(0, line)
            wanted.update(proxy.name for proxy in line.flat_proxy_args)
    return recipe, _free(recipe, [proxy for line in recipe for proxy in line.flat_proxy_args])


def _free(lines: Sequence[BoundSymbol], read: Sequence[Proxy]) -> list[Proxy]:
    made = {proxy.name for line in lines for proxy in line.flat_proxy_outs}
    return traces.unique([proxy for proxy in read if proxy.name not in made])


def _is_worthwhile(
    tensor: Proxy, recipe: Sequence[BoundSymbol], sources: Sequence[Proxy], unsaved: Sequence[Proxy]
) -> bool:
    if not all(map(_can_be_repeated, recipe)):
        return False
    # A reduction is only done again if that saves the memory as well.
    size, allowed = byte_count([tensor]), _SLACK if any(map(_is_a_costly_op, recipe)) else 1 + _SLACK
    # Saving costs a write and a read.
    return bool(recipe) and byte_count(unsaved) <= allowed * size and byte_count(sources) < 2 * size


def _with_recipe(
    region: BoundSymbol, recipe: Sequence[BoundSymbol], sources: Sequence[Proxy], *outputs: Proxy
) -> BoundSymbol:
    made = {proxy.name for line in recipe for proxy in line.flat_proxy_outs}
    known = made | {source.name for source in sources}
    # Thunder may have repeated some of the same lines here.
    lines = [*recipe, *(line for line in region.subsymbols if not {p.name for p in line.flat_proxy_outs} <= known)]
    inputs = traces.unique([*sources, *(proxy for proxy in region.args if proxy.name not in made)])
    return nvfuser.fused_again(region, inputs, lines, [*region.output, *outputs])
