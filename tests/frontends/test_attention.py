"""Attention gets neither repeated keys nor a mask that hides only later keys, and gives eager's results."""

import pytest
import torch
from torch.nn import functional

from tests.support import DEVICE, assert_like_eager, compiled, randn
from thunder_ext import explain
from thunder_ext.frontends.dynamo import attention
from thunder_ext.runtime.attention import Attention

pytestmark = pytest.mark.nvfuser
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The shapes of the queries and keys, and whether there was a mask."""
    monkeypatch.setattr(attention, "_WORTH_LOOKING", 1)
    calls = []

    def spying(attend, *rest):
        def spy(query, key, value, **options):
            calls.append((query.shape[1:3], key.shape[1:3], options.get("attn_mask") is not None))
            return attend(query, key, value, **options)

        return Attention(spy, *rest)

    monkeypatch.setattr(attention, "Attention", spying)
    return calls


def expanded(x):
    batch, heads, length, width = x.shape
    return x[:, :, None].expand(batch, heads, 3, length, width).reshape(batch, heads * 3, length, width)


def layer(repeat):
    def fn(q, k, v, kept):
        rows, keys = (torch.arange(x.shape[2], device=x.device) for x in (q, k))
        mask = ((keys <= rows[:, None]) | (q.shape[2] == 1)) & kept[:, None, None]
        h = functional.scaled_dot_product_attention(
            q * 0.5, repeat(k.tanh()), repeat(v.tanh()), attn_mask=mask, scale=0.2
        )
        return h.transpose(1, 2).reshape(q.shape[0], q.shape[2], -1) / 4

    return fn


def arguments(rows, keys, dtype, *, padding=0, grad=False):
    q, k, v = (randn(2, heads, n, 64, dtype=dtype, grad=grad) for heads, n in ((6, rows), (2, keys), (2, keys)))
    kept = torch.ones(2, keys, dtype=torch.bool, device=DEVICE)
    kept[0, keys - padding :] = False
    return q, k, v, kept


@DTYPES
@pytest.mark.parametrize("repeat", [expanded, lambda x: x.repeat_interleave(3, dim=1)], ids=["expand", "interleave"])
def test_a_mask_is_kept_only_for_the_batches_that_are_padded(repeat, dtype, kernel_calls):
    runner = compiled(fn := layer(repeat))
    for padding in (0, 3, 0):
        assert_like_eager(runner, fn, *arguments(16, 16, dtype, padding=padding, grad=True))
    assert [has_mask for *_, has_mask in kernel_calls] == [False, True, False]
    # On a GPU no kernel takes groups in float32.
    assert kernel_calls[0][1] == (6 if DEVICE.type == "cuda" and dtype is torch.float32 else 2, 16)
    assert not explain(runner).recompilations


@DTYPES
def test_one_token_attends_to_its_groups_keys_as_they_are(dtype, kernel_calls):
    assert_like_eager(compiled(fn := layer(expanded)), fn, *arguments(1, 24, dtype, padding=5))
    assert [(keys, has_mask) for _, keys, has_mask in kernel_calls] == [((2, 24), True)]


@DTYPES
def test_a_token_that_sees_no_key(dtype):
    assert_like_eager(runner := compiled(fn := layer(expanded)), fn, *arguments(1, 64, dtype, padding=64))
    assert "as_a_bias" in [op.name for op in explain(runner).ops]


@DTYPES
def test_a_prefill_reads_only_the_keys_that_it_has_filled(dtype, kernel_calls):
    assert_like_eager(compiled(fn := layer(expanded)), fn, *arguments(8, 24, dtype, padding=16))
    assert [(keys[1], has_mask) for _, keys, has_mask in kernel_calls] == [(8, False)]


def test_lengths_vary(kernel_calls):
    runner = compiled(fn := layer(expanded), dynamic=True)
    for length, padding in ((9, 0), (12, 2), (20, 0)):
        assert_like_eager(runner, fn, *arguments(length, length, torch.float32, padding=padding, grad=True))
    assert [has_mask for *_, has_mask in kernel_calls] == [False, True, False]


def test_a_mask_that_is_broadcast_over_the_queries_is_not_taken_for_a_causal_one(kernel_calls):
    def fn(q, k, v, kept):
        return functional.scaled_dot_product_attention(q[:, :2], k, v, attn_mask=(kept & kept)[:, None, None])

    runner, (*given, kept) = compiled(fn), arguments(8, 8, torch.float32)
    assert_like_eager(runner, fn, *given, kept)
    assert_like_eager(runner, fn, *given, kept & (torch.arange(8, device=DEVICE) == 0))
    assert [has_mask for *_, has_mask in kernel_calls] == [False, True]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("is_before", [False, True])
def test_keys_that_are_written_after_they_were_repeated(is_before, grad):
    def fn(q, k, v, kept):
        keys, values = expanded(k := k + 1), expanded(v)
        if is_before:
            k.mul_(2)
        h = functional.scaled_dot_product_attention(q, keys, values)
        return h, k.add_(1)

    assert_like_eager(compiled(fn), fn, *arguments(8, 8, torch.float32, grad=grad))


def test_keys_that_are_tiled_are_not_taken_for_groups():
    def tiled(x):
        return x[:, None].expand(2, 3, 2, 8, 64).reshape(2, 6, 8, 64)

    assert_like_eager(compiled(fn := layer(tiled)), fn, *arguments(8, 8, torch.float32))
