"""Cutting a long region into parts. nvFuser's time to compile grows much faster than a definition's length."""

from __future__ import annotations

import dataclasses
import itertools

from ..ir.definition import Body
from ..upstream import nvfuser, steps, traces
from ..upstream.proxies import Proxy, TensorProxy
from .costs import byte_count

# Counted in custom ops and reductions. The backward of two norms with their neighbours is not long.
_LONG = 16
_SHORTEST_PART, _LONGEST_PART = 3, 8


def parts_of(body: Body) -> list[Body]:
    """Empty if the region is short. A part starts with the same op as the region, so equal layers give equal parts."""
    lines = body.lines
    marks = [index for index, line in enumerate(lines) if steps.step_of(line) or not nvfuser.is_cheap(line)]
    if len(marks) <= _LONG:
        return []
    last_use = {proxy.name: index for index, line in enumerate(lines) for proxy in line.flat_proxy_args}
    last_use |= {proxy.name: len(lines) for proxy in body.results}
    # What a cut before each line would have to store.
    crossing: list[list[Proxy]] = [[]]
    for index, line in enumerate(lines):
        crossing.append([p for p in (*crossing[-1], *line.flat_proxy_outs) if last_use.get(p.name, 0) > index])
    cuts, count = [0], 1
    for before, mark in itertools.pairwise(marks):
        possible = [i for i in range(mark, before, -1) if all(isinstance(p, TensorProxy) for p in crossing[i])]
        if possible and count >= (_SHORTEST_PART if lines[mark].sym == lines[marks[0]].sym else _LONGEST_PART):
            cuts.append(min(possible, key=lambda i: byte_count(crossing[i])))
            count = 0
        count += 1
    parts = []
    for start, end in itertools.pairwise([*cuts, len(lines)]):
        own = lines[start:end]
        made = {proxy.name for line in own for proxy in line.flat_proxy_outs}
        inputs = traces.unique([proxy for line in own for proxy in line.flat_proxy_args if proxy.name not in made])
        if results := traces.unique([proxy for proxy in crossing[end] if proxy.name in made]):
            parts.append(dataclasses.replace(body, inputs=inputs, lines=own, results=results))
    return parts if len(parts) > 1 else []
