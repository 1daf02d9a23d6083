"""How much memory traffic a region saves."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import torch

from ..upstream import lines, traces
from ..upstream.proxies import TensorProxy, TensorSpec, tensors
from ..upstream.steps import BoundSymbol
from .program import Node


def bytes_saved(region: BoundSymbol, node_of: Callable[[BoundSymbol], Node | None]) -> int:
    """The traffic of one kernel per op, less that of one kernel for the region.

    Unfused, each op reads its tensors once and writes its results. Views and casts count as free, and so do the
    temporaries inside an op.
    """
    # For each value: the tensor that it is a view or cast of, and how many of that one's elements it covers.
    roots: dict[str, tuple[str, int]] = {}
    counts: dict[str, int] = {}
    widths: dict[str, int] = {}
    makers: dict[str, Node | int] = {}
    reads: dict[str, dict[Node | int, int]] = defaultdict(dict)

    def add_root(tensor: TensorProxy, width: int) -> None:
        counts[tensor.name], widths[tensor.name] = math.prod(TensorSpec.of(tensor).shape), width
        roots[tensor.name] = tensor.name, counts[tensor.name]

    for tensor in tensors(region.args):
        add_root(tensor, TensorSpec.of(tensor).dtype.itemsize)
    for line in region.subsymbols:
        given = [roots[tensor.name] for tensor in traces.tensor_inputs(line) if tensor.name in roots]
        if given and lines.only_relabels(line):
            roots[line.output.name] = given[0][0], min(given[0][1], math.prod(TensorSpec.of(line.output).shape))
            continue
        # A line that Thunder added, such as a sum of gradients, would be a kernel of its own.
        node = node_of(line)
        owner = node or id(line)
        for root, count in given:
            if makers.get(root) != owner:
                reads[root][owner] = min(counts[root], max(count, reads[root].get(owner, 0)))
        for tensor in traces.tensor_outputs(line):
            narrowest = min((widths[root] for root, _ in given), default=16) if node is None else 16
            add_root(tensor, min(_width_in_eager(tensor, node), narrowest))
            makers[tensor.name] = owner
    kept = {roots[tensor.name][0] for tensor in tensors(region.output) if tensor.name in roots}
    saved = 0
    for root, readers in reads.items():
        if not readers:
            continue
        elements = sum(readers.values())
        if root not in makers:
            elements = max(0, elements - counts[root])
        elif root not in kept:
            elements += counts[root]
        saved += elements * widths[root]
    return saved


def _width_in_eager(tensor: TensorProxy, node: Node | None) -> int:
    """A kernel holds in float32 what eager would store in the op's own dtype."""
    spec = TensorSpec.of(tensor)
    kinds = [getattr(torch, result.partition("[")[0]) for result in (() if node is None else node.results)]
    floats = [dtype.itemsize for dtype in kinds if dtype.is_floating_point]
    return min(spec.dtype.itemsize, floats[0]) if floats and spec.dtype.is_floating_point else spec.dtype.itemsize
