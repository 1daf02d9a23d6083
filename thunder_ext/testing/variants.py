"""Other arguments on which a translator has to be right, made from one sample."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from ..upstream.proxies import map_leaves, tensors

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

Tree = TypeVar("Tree")


def map_tensors(fn: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def with_dtype(values: Tree, dtype: torch.dtype, only: torch.dtype | None = None) -> Tree:
    """`values` with each ordinary float tensor and dtype changed, or with `only` just those of that dtype."""
    changed = FLOATS if only is None else (only,)

    def convert(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(dtype) if leaf.dtype in changed else leaf
        return dtype if isinstance(leaf, torch.dtype) and leaf in changed else leaf

    return map_leaves(convert, values)


def _strided(tensor: torch.Tensor) -> torch.Tensor:
    """The same values with gaps between them, and the dimensions in reverse order in memory."""
    if tensor.ndim == 0:
        return tensor
    backwards = list(reversed(range(tensor.ndim)))
    return tensor.new_empty([*(tensor.shape[dim] for dim in backwards), 2])[..., 1].permute(backwards).copy_(tensor)


def variants(values: Tree) -> Iterator[tuple[str, Tree]]:
    given = tensors(values)
    if not given:
        return
    yield "strided", map_tensors(_strided, values)
    first = max(given, key=lambda tensor: tensor.ndim)
    if first.ndim > 0 and first.numel() > 0:
        rows = first.shape[0]

        def has_rows(tensor: torch.Tensor) -> bool:
            # A vector as long as a square matrix is more likely its weight than its rows.
            return tensor.shape[:1] == (rows,) and (tensor.ndim == first.ndim or tensor.shape != first.shape[-1:])

        yield "empty", map_tensors(lambda tensor: tensor[:0] if has_rows(tensor) else tensor, values)
    main = next((tensor.dtype for tensor in given if tensor.dtype in FLOATS), None)
    if main is None:
        return
    # An eps hides in the rounding until the values are small beside it.
    small = map_tensors(lambda tensor: tensor * 2**-7 if tensor.dtype in FLOATS else tensor, values)
    yield "small-valued", small
    for dtype in FLOATS[:3]:
        if dtype != main:
            yield str(dtype).removeprefix("torch."), with_dtype(values, dtype, main)
