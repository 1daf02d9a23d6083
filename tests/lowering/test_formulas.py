"""The torch functions that a reference may use through a formula: their values, and their gradients."""

import math

import pytest
import torch
from torch.nn import functional

import thunder_ext
from tests.support import DEVICE, assert_like_eager, define, jit, randn

pytestmark = pytest.mark.nvfuser


def classes(y):
    """Some are the `ignore_index` below."""
    return (y[:, 0].abs() * 3).long().clamp(max=4)


SMOOTH = {
    "std": lambda x, y: x.std(-1, unbiased=False) + torch.std(y, dim=1, correction=2),
    "var": lambda x, y: x.var(0, False, True) + torch.var(y, True),
    "std_mean": lambda x, y: torch.mul(*torch.std_mean(x, (0, 1), keepdim=True)) * y,
    "vector_norm": lambda x, y: torch.linalg.vector_norm(x, dim=-1) + torch.linalg.vector_norm(y, 3, 1),
    "norm": lambda x, y: x.norm(dim=-1) + y.norm(1) + torch.norm(y, math.inf, 1),
    "norm of zeros": lambda x, y: (x * 0).norm(dim=-1) + y.sum(-1),
    "roll": lambda x, y: x.roll(2, -1) + torch.roll(y, (-1, 7), (0, 1)) + x.roll(3),
    "logit": lambda x, y: torch.logit(x.sigmoid()) + y.logit(0.2),
    "mse": lambda x, y: functional.mse_loss(x, y),
    "l1": lambda x, y: functional.l1_loss(x, y, reduction="sum"),
    "huber": lambda x, y: functional.huber_loss(x, y, "none", 0.7) + functional.smooth_l1_loss(x, y, beta=0.5),
    "kl_div": lambda x, y: functional.kl_div(x, y.softmax(-1), reduction="batchmean"),
    "binary": lambda x, y: functional.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
    "logits": lambda x, y: functional.binary_cross_entropy_with_logits(x.relu(), y.sigmoid(), pos_weight=y[0].detach()),
    "nll": lambda x, y: functional.nll_loss(x + y, classes(y), y[0].detach().exp(), ignore_index=1),
    "cross_entropy": lambda x, y: functional.cross_entropy(x + y, classes(y), ignore_index=1, label_smoothing=0.1),
    "soft targets": lambda x, y: functional.cross_entropy(x, y.softmax(-1), reduction="none"),
}
INDEXING = {
    "argmax": lambda x, y: x.floor().argmax(-1) + torch.argmin(y.floor()),
    "argmax with NaN": lambda x, y: x.log().argmax(0, keepdim=True) + y.log().argmin(0),
    "gather": lambda x, y: x.gather(1, classes(y)[:3, None]),
    "cumsum": lambda x, y: x.cumsum(-1) + y,
}


def fused_call(reference, *args, **options):
    op = define("(Tensor x, Tensor y) -> Tensor", reference)
    with thunder_ext.register(op, reference=reference, **options):
        assert_like_eager(fn := jit(lambda x, y: op(x, y)), reference, *args)
        (call,) = thunder_ext.explain(fn).calls
    assert call.fused, call.reason
    return call


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.mostly_slow
def test_values_and_gradients(name):
    call = fused_call(SMOOTH[name], randn(6, 5, grad=True), randn(6, 5, grad=True), backward="fused")
    assert call.backward == "fused", call.backward_reason


@pytest.mark.parametrize("name", INDEXING)
def test_values(name):
    fused_call(INDEXING[name], randn(6, 5), randn(6, 5))


def test_half_precision_is_summed_in_float32():
    x = torch.full((3, 4096), 200.0, dtype=torch.float16, device=DEVICE)
    fused_call(lambda x, y: x.norm(dim=-1) + functional.mse_loss(x, y), x, x * 0)


@pytest.mark.parametrize("shape", [(6, 5), (1, 5), (6, 1)])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "formula",
    [
        *("x.topk(k).values", "x.topk(k).indices", "x.argsort(-1)[:, :k]", "x.cumsum(-1)[:, :k]", "x.gather(1, at)"),
        *("x.index_select(1, at[0])", "x[:, at[0]]", "functional.pad(x, (0, k - n))"),
        "functional.embedding(at[:, 0], x.T[:, :1]).expand(-1, k)",
    ],
)
@pytest.mark.mostly_slow
def test_few_picked_elements_are_broadcast(formula, count, shape):
    """nvFuser learns late that such a dimension has size one."""
    picked = eval(f"lambda x, at, k, n: {formula}")
    k = min(count, n := shape[1])

    def reference(x, at):
        return (s := x * 1.7)[:, None] - picked(s, at, k, n)[..., None]

    thunder_ext.register(op := define("(Tensor x, Tensor at) -> Tensor", reference), reference=reference)
    at = torch.arange(k, device=DEVICE).flip(0).repeat(shape[0], 1)
    assert_like_eager(fn := jit(lambda x, at: op(x, at) * 2), lambda x, at: reference(x, at) * 2, randn(*shape), at)
    assert thunder_ext.explain(fn).calls[0].fused != ("topk" in formula and k == 1 < n)
