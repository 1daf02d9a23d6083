"""The geometry of the dataflow picture: one op per row, with the inputs to its left and longer edges to its right."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from . import wording
from .folding import Fold, Folded, Twins, joined, pattern, rows
from .model import Account

# In pixels. The font is monospace, so that the width of a text is known.
CHAR = 7.3
NODE_HEIGHT, PILL_HEIGHT, _GAP, _LANE, _MARGIN = 26, 20, 16, 10, 14
COLOURS = 6


@dataclass
class Node:
    twins: Twins
    place: str
    # What is written beside it, on two lines.
    where: str
    code: str
    pills: list[str]
    y: float = 0
    height: float = 0


@dataclass
class Box:
    """A region's or an executor's stretch of rows, or a fold's."""

    label: str
    top: float
    bottom: float
    # A region's number among the colours, or a fold's depth.
    level: int | None = None


@dataclass
class Drawing:
    direction: str
    nodes: list[Node] = field(default_factory=list)
    bands: list[Box] = field(default_factory=list)
    folds: list[Box] = field(default_factory=list)
    edges: list[str] = field(default_factory=list)
    # The left edges of the columns.
    node_x: float = 0
    node_width: float = 0
    place_x: float = 0
    text_x: float = 0
    width: float = 0
    height: float = _MARGIN


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def colours(account: Account) -> dict[str, int]:
    return {region.name: n % COLOURS for n, region in enumerate((*account.regions, *account.backward_regions))}


def draw(account: Account, folded: Folded, direction: str) -> Drawing:
    drawing, colour = Drawing(direction), colours(account)
    _add_rows(drawing, folded.items, 0, account)
    for (name, _), run in itertools.groupby(drawing.nodes, lambda node: (node.place, _folds_above(drawing, node))):
        first, *_, last = [*run] * 2
        top, bottom = first.y - first.height / 2 - 5, last.y + last.height / 2 + 5
        drawing.bands.append(Box(name, top, bottom, colour.get(name)))
    drawing.node_x = 2 * _MARGIN + _widest(pill for node in drawing.nodes for pill in node.pills) + 50
    drawing.node_width = max(90, _widest(clipped(node.twins[0].label, 40) for node in drawing.nodes) + 20)
    lanes = _add_edges(drawing, folded)
    drawing.place_x = drawing.node_x + drawing.node_width + _LANE * (lanes + 2) + 8
    drawing.text_x = drawing.place_x + _widest(band.label for band in drawing.bands) + 26
    texts = (text for node in drawing.nodes for text in (node.where, node.code))
    drawing.width = drawing.text_x + _widest(texts) + 2 * _MARGIN
    return drawing


def _widest(texts: Iterator[str]) -> float:
    return round(CHAR * max(map(len, texts), default=0))


def _folds_above(drawing: Drawing, node: Node) -> int:
    return sum(edge < node.y for fold in drawing.folds for edge in (fold.top, fold.bottom))


def _is_drawn(twins: Twins, direction: str) -> bool:
    return direction == "forward" or any(op.has_gradient or op.backward for op in twins)


def _add_rows(drawing: Drawing, items: Sequence[Twins | Fold], depth: int, account: Account) -> None:
    for item in items if drawing.direction == "forward" else reversed(items):
        if not any(_is_drawn(twins, drawing.direction) for twins in rows([item])):
            continue
        if isinstance(item, Fold):
            top = drawing.height
            drawing.height += 32
            _add_rows(drawing, item.items, depth + 1, account)
            label = f"×{item.count}  {item.label}  (the first is drawn)"
            drawing.folds.append(Box(label, top, drawing.height - 4, depth))
            drawing.height += 10
        else:
            node = _node(item, drawing.direction, account)
            if drawing.nodes and drawing.nodes[-1].twins[0].source == item[0].source:
                node.code = ""
            node.height = max(NODE_HEIGHT, len(node.pills) * (PILL_HEIGHT + 3) - 3)
            node.y = drawing.height + node.height / 2
            drawing.height += node.height + _GAP
            drawing.nodes.append(node)


def _node(twins: Twins, direction: str, account: Account) -> Node:
    op = twins[0]
    regions = wording.region_names(account)
    # A product whose reshape is in a region is not fused, and must not look it.
    ranked = sorted(getattr(op, direction), key=regions.__contains__)
    place = next(iter(ranked), "removed" if op.removed and direction == "forward" else "no work")
    where = [joined(twin.module for twin in twins), wording.short_source(op.source)]
    if direction == "forward" and op.is_output:
        where.append("→ output")
    if (everywhere := wording.places(twins, direction, regions)) != place:
        where.append(everywhere)
    names = [x for twin in twins for x in twin.inputs] if direction == "forward" else []
    pills = [joined([name, *(x for x in names if pattern(x) == pattern(name))]) for name in op.inputs if names]
    pills = pills if len(twins) > 1 else list(names)
    shown = [pill if len(pill) <= 44 else "…" + pill[-43:] for pill in dict.fromkeys(pills)]
    return Node(twins, place, clipped("  ".join(filter(None, where)), 76), clipped(op.code or "", 76), shown)


def _add_edges(drawing: Drawing, folded: Folded) -> int:
    """Returns the number of lanes. A result keeps one lane down to its last reader."""
    row = {node.twins[0].id: index for index, node in enumerate(drawing.nodes)}
    targets = defaultdict(set)
    for node in drawing.nodes:
        op = node.twins[0]
        for maker in {folded.first[index] for index in op.reads} & row.keys():
            start, end = (row[maker], row[op.id]) if drawing.direction == "forward" else (row[op.id], row[maker])
            targets[start].add(end)
    middle, right = drawing.node_x + drawing.node_width / 2, drawing.node_x + drawing.node_width
    busy_until: list[int] = []
    for start, ends in sorted(targets.items()):
        y = drawing.nodes[start].y
        if start + 1 in ends:
            drawing.edges.append(f"M{middle},{y + NODE_HEIGHT / 2} V{drawing.nodes[start + 1].y - NODE_HEIGHT / 2}")
        if far := sorted(end for end in ends if end > start + 1):
            lane = next((n for n, until in enumerate(busy_until) if until <= start), len(busy_until))
            busy_until[lane : lane + 1] = [far[-1]]
            x = right + _LANE * (lane + 2)
            for stop in (drawing.nodes[end].y - 5 for end in far):
                drawing.edges.append(f"M{right},{y + 5} H{x - 5} q5,0 5,5 V{stop - 5} q0,5 -5,5 H{right}")
    return len(busy_until)
