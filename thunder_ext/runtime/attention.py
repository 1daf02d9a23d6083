"""Calling torch's attention in the form for which it has its fastest kernel."""

from __future__ import annotations

import collections
import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..ops.layout import in_order
from ..upstream import capturing, library

# A size gets cuDNN once it has come so often.
_CALLS_TO_SPECIALIZE = 128
_REMEMBERED_SIZES = 4096

# The switch is the process's.
_switching = threading.Lock()


class Masking(enum.IntEnum):
    SOME_KEYS, LATER_KEYS, NO_KEYS = range(3)


def masking_of(mask: Tensor) -> Masking:
    """Waits for the GPU, as eager code does to find out whether it needs a mask."""
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return Masking.SOME_KEYS
    causal = mask.new_ones(mask.shape[-2:]).tril_()
    is_causal, is_full = torch.stack([(mask == causal).all(), mask.all()]).tolist()
    if is_full:
        return Masking.NO_KEYS
    return Masking.LATER_KEYS if is_causal else Masking.SOME_KEYS


def as_a_bias(mask: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """What torch makes of a mask at each call. The others are those of a call that takes it."""
    hidden = library.hidden_score(query, key, value, attn_mask=mask, enable_gqa=True)
    return query.new_full(mask.shape, hidden).masked_fill_(mask, 0.0)


@dataclass(frozen=True)
class Attention:
    """One call in a graph. It gets keys and values that are yet to be repeated `repeats` times."""

    attend: Callable[..., Tensor]
    repeats: int
    # That of eager's result in memory, which another kernel may not keep.
    order: tuple[int, ...] | None
    has_varying_sizes: bool

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, masking: Masking, **options: Any) -> Tensor:
        rows, keys = query.shape[-2], key.shape[-2]
        if masking == Masking.NO_KEYS:
            options["attn_mask"] = None
        elif masking == Masking.LATER_KEYS and options["attn_mask"].shape[-2:] == (rows, keys):
            options |= {"attn_mask": None, "is_causal": True}
            if keys > rows:
                key, value = key[..., :rows, :], value[..., :rows, :]
        result = self._grouped(query, key, value, options)
        return result if self.order is None else in_order(result, self.order)

    def _grouped(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        if self.repeats == 1:
            return self.attend(query, key, value, **options)
        mask = options.get("attn_mask")
        # Only cuDNN takes both groups and a mask.
        grouped = options | {"enable_gqa": True}
        if (mask is None or not self.has_varying_sizes) and library.has_attention_kernel(query, key, value, **grouped):
            return self.attend(query, key, value, **grouped)
        batch, heads, rows, _ = query.shape
        if rows == 1 and not options.get("is_causal") and (mask is None or mask.shape[-3:-2] in ((), (1,))):
            # The heads that share their keys are taken for queries of one head.
            folded = query.unflatten(1, (-1, self.repeats)).squeeze(3)
            return self.attend(folded, key, value, **options).reshape(batch, heads, 1, -1)
        key, value = (x.unsqueeze(2).expand(-1, -1, self.repeats, -1, -1).flatten(1, 2) for x in (key, value))
        return self.attend(query, key, value, **options)


def without_setup() -> Callable[..., Tensor]:
    """Attention at sizes that vary. cuDNN's kernel is the fastest, but is slow to set itself up for each size."""
    counts: collections.Counter[tuple[torch.Size, ...]] = collections.Counter()

    def run(*args: Any, **kwargs: Any) -> Tensor:
        if len(counts) > _REMEMBERED_SIZES:
            counts.clear()
        sizes = tuple([given.shape for given in (*args, *kwargs.values()) if isinstance(given, Tensor)])
        counts[sizes] += 1
        # A checkpoint has to meet the same kernel when it runs the call again.
        if counts[sizes] <= _CALLS_TO_SPECIALIZE or capturing.hooks_saved_tensors():
            with _switching:
                was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
                try:
                    if library.has_attention_kernel(*args, **kwargs):
                        return scaled_dot_product_attention(*args, **kwargs)
                finally:
                    torch.backends.cuda.enable_cudnn_sdp(was_enabled)
        return scaled_dot_product_attention(*args, **kwargs)

    return run
