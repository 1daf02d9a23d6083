"""Computing a tensor again in a fused backward, where that is cheaper than saving it.

Thunder weighs tensors by their dtype alone. So it writes out `x + bias` for the backward, to avoid reading `bias`.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.graph import MATRIX_PRODUCTS, RANDOM
from ..upstream import compilation, nvfuser, steps, traces
from ..upstream.lines import is_region
from ..upstream.proxies import Proxy, tensors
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
    size, allowed = byte_count([tensor]), 1 + _SLACK
    for line in recipe:
        if (lowered := getattr(steps.step_of(line), "lowered", None)) is None:
            if not nvfuser.is_cheap(line):
                return False
        elif lowered.graph.uses(RANDOM | MATRIX_PRODUCTS):
            return False
        elif lowered.is_costly:
            # A reduction is only done again if that saves the memory as well.
            allowed = _SLACK
    # Saving costs a write and a read.
    return bool(recipe) and byte_count(unsaved) <= allowed * size and byte_count(sources) < 2 * size


def _with_recipe(region: BoundSymbol, recipe: Sequence[BoundSymbol], sources: Sequence[Proxy]) -> BoundSymbol:
    made = {proxy.name for line in recipe for proxy in line.flat_proxy_outs}
    known = made | {source.name for source in sources}
    # Thunder may have repeated some of the same lines here.
    lines = [*recipe, *(line for line in region.subsymbols if not {p.name for p in line.flat_proxy_outs} <= known)]
    inputs = traces.unique([*sources, *(proxy for proxy in region.args if proxy.name not in made)])
    return nvfuser.fused_again(region, inputs, lines, region.output)
