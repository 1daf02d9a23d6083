"""The comparator finds a small fault in a large tensor, and passes what only rounds another way."""

import math

import pytest
import torch
from torch.nn import functional

from thunder_ext.comparing import judging
from thunder_ext.comparing.jitter import jittered
from thunder_ext.comparing.judging import difference, tolerance_of
from thunder_ext.comparing.perturbing import perturbed

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


def judged(fused, original, precision):
    """`fused` is a function, which the comparator may run again."""
    roundings = lambda: jittered(lambda: {"y": fused()}, precision)
    return difference({"y": fused()}, {"y": original}, tolerance_of(precision), roundings)


FAULTS = {
    "a row of zeros": lambda y: y[20000].zero_(),
    "a row from its neighbour": lambda y: y[20000].copy_(y[20001]),
    "a NaN": lambda y: y[20000, 3].fill_(math.nan),
    "an infinity": lambda y: y[20000, 3].fill_(math.inf),
    "a flipped sign": lambda y: y[20000, y[20000].abs().argsort()[8]].neg_(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.mostly_slow
def test_one_fault_in_32768_rows_is_found_on_either_side(fault, dtype, monkeypatch):
    monkeypatch.setattr(judging, "_BLOCK", 2**17)
    x = torch.randn(32768, 16).to(dtype)
    right = functional.silu(x) * 3
    FAULTS[fault](wrong := right.clone())
    assert "at [20000, " in judged(lambda: functional.silu(x) * 3, wrong, dtype)
    assert "at [20000, " in difference({"y": wrong}, {"y": right}, tolerance_of(dtype))


def quantized(x, scale, dtype, to_integer=torch.round):
    scaled = (x / scale).clamp(-127, 127)
    return (to_integer(scaled) if dtype is torch.int8 else scaled).to(dtype)


def per_row(x):
    return x.abs().amax(-1, keepdim=True) / 127


ROUNDING_ONLY = {
    "cancelling": lambda x: (x + 30) - (x + 30).mean(-1, keepdim=True),
    "a small difference": lambda x: (x / 64).exp() - 1,
    "a sharp softmax": lambda x: (x * 11.3).softmax(-1),
    "a sum of both signs": lambda x: (x * 1.7).sin().sum(),
    "sums of columns": lambda x: (x * x.sigmoid() - 0.2).sum(0),
    "a norm with outliers": lambda x: x**5 * (x**5).abs().mean(-1, keepdim=True).reciprocal(),
    "a threshold": lambda x: torch.where(x * 1.3 > 0.7, x + 5, x),
    "int8": lambda x: quantized(x, per_row(x), torch.int8),
    "fp8": lambda x: quantized(x, per_row(x), torch.float8_e4m3fn),
    "quantized and back": lambda x: quantized(x, per_row(x), torch.int8) * per_row(x),
}


@pytest.mark.parametrize("shape", [(3, 5), (2048, 8), (256, 515)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
@pytest.mark.parametrize("name", ROUNDING_ONLY)
def test_skipped_rounding_and_ties_pass(name, dtype, shape):
    fn, x = ROUNDING_ONLY[name], torch.randn(shape).to(dtype)
    original, wide = fn(x), torch.float64 if dtype is torch.float32 else torch.float32
    assert judged(lambda: fn(x.to(wide)).to(original.dtype), original, dtype) is None


MISTAKES = {
    "floor for round": (lambda x: quantized(x, per_row(x), torch.int8, torch.floor), ROUNDING_ONLY["int8"]),
    "another slope": (lambda x: functional.leaky_relu(x, 0.1), lambda x: functional.leaky_relu(x, 0.2)),
    "three percent": (lambda x: x.tanh() * 1.03, torch.tanh),
    "silu for gelu": (functional.silu, functional.gelu),
    "a norm that is not centred": (lambda x: functional.rms_norm(x, [64]), lambda x: functional.layer_norm(x, [64])),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_not_put_down_to_rounding(name, dtype):
    (wrong, right), x = MISTAKES[name], torch.randn(64, 64).to(dtype)
    expected = right(x)
    assert "differs at" in judged(lambda: wrong(x.double()).to(expected.dtype), expected, dtype)


def test_masked_values_excuse_nothing_and_large_integers_are_exact():
    logits = torch.randn(4, 64).masked_fill(torch.arange(64) > 8, -1e9)
    assert difference({"y": logits + 0.01}, {"y": logits}, 1e-5)
    assert difference({"y": torch.tensor([2**60 + 1])}, {"y": torch.tensor([2**60])}, 1e-5)
    assert "bfloat16" in difference({"y": logits.bfloat16()}, {"y": logits}, 1.0)


def test_perturbed_values_keep_what_they_are():
    zeros, gain, scale, mask, ids = torch.zeros(9, 8), torch.ones(8), torch.rand(9), torch.eye(3), torch.arange(4)
    state = torch.get_rng_state()
    new = perturbed([zeros, gain, scale, mask, ids, 1e-5], spread=2.0)
    assert new[0].min() < -1 < 1 < new[0].max()
    assert len(new[1].unique()) == 8
    assert ((new[2] > 0) & (new[2] < scale)).all()
    assert (new[3] is mask, new[4] is ids, new[5]) == (True, True, 1e-5)
    assert torch.equal(state, torch.get_rng_state())
