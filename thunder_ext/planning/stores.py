"""Writing a value into existing memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..runtime.region import region_of, with_stores
from ..upstream import steps
from ..upstream.proxies import Proxy, opaque_value
from ..upstream.steps import BoundSymbol, Opaque

_NAME = "write_in_place"


def _write(value: torch.Tensor, destination: torch.Tensor) -> None:
    destination.copy_(value)


def store(value: Proxy, destination: Proxy) -> BoundSymbol:
    """A line that torch runs, in order, unless `merge_stores` hands it to the region that computes the value."""
    token = opaque_value()
    return steps.mark_effect(Opaque(_NAME, _write, token, barrier=True).bind(value, destination, output=token))


def merge_stores(lines: Sequence[BoundSymbol]) -> list[BoundSymbol]:
    """Give each region the stores of its own results that directly follow it. `lines` has no `del`."""
    last_use = {proxy.name: index for index, line in enumerate(lines) for proxy in line.flat_proxy_args}
    result: list[BoundSymbol] = []
    index = 0
    while index < len(lines):
        line = lines[index]
        stores: list[BoundSymbol] = []
        index += 1
        made = {proxy.name for proxy in line.flat_proxy_outs} if region_of(line) else set()
        while made and lines[index].sym is steps.helper_symbol(_NAME):
            value, destination = lines[index].args
            if value.name not in made or destination.name in made | {earlier.args[1].name for earlier in stores}:
                break
            stores.append(lines[index])
            index += 1
        if stores:
            line = with_stores(line, stores, [p for p in line.flat_proxy_outs if last_use.get(p.name, -1) >= index])
        result.append(line)
    return result
