"""The formula layer against torch: most cases run one function on expressions and on tensors."""

import pytest
import torch

import thunder_ext
from tests.support import DEVICE, jit, randn, unique_name
from thunder_ext import TranslationError, testing
from thunder_ext.translators import cat, formula, iota, where

pytestmark = pytest.mark.nvfuser


def run(fn, eager, *args):
    """`fn` as the formula of an op whose kernel is `eager`."""
    schema = f"({', '.join(f'Tensor a{i}' for i in range(len(args)))}) -> Tensor"
    kernel = lambda *args: eager(*args).clone(memory_format=torch.contiguous_format)
    op = torch.library.custom_op(unique_name(), kernel, mutates_args=(), schema=schema)
    op.register_fake(kernel)
    shapes = []

    def translator(*args):
        shapes.append((result := fn(*args)).shape)
        return result

    thunder_ext.register(op, formula(translator))
    jitted = jit(lambda *args: op(*args))
    result = jitted(*args)
    testing.assert_fused(jitted, op)
    assert set(shapes) == {tuple(result.shape)}
    return result


SAME_AS_TORCH = {
    "arithmetic": lambda x, y: (1 - x) * y / (2 + y.abs()) - 3 / (x**2 + 1) + -x,
    "functions": lambda x, y: x.sin() * y.cos() + x.erf() + x.tanh().expm1() + y.exp().log1p().sqrt().log(),
    "rounding": lambda x, y: (x * 3).round() + y.floor(),
    "clamp": lambda x, y: x.clamp(-0.5, 0.25) + x.clamp(max=0.0) + x.maximum(y) * x.minimum(y),
    "logic": lambda x, y: ((x > y) & ~(x >= 1)) | ((x <= -1) & (y < 0)) | x.isnan(),
    "reductions": lambda x, y: x.sum((0, 2), keepdim=True) + x.amax(-1, keepdim=True) * x.amin(0) - x.mean(),
    "mean": lambda x, y: x.mean((-1, 0)),
    "unsqueeze": lambda x, y: x.unsqueeze(-1) * y.unsqueeze(0).unsqueeze(2).squeeze(0).unsqueeze(0),
    "expand": lambda x, y: y.expand((4, 6)).sum(0),
    "reshape": lambda x, y: (x.unflatten(-1, (2, -1)) * 2).reshape((-1, 3)),
    "narrow": lambda x, y: x.narrow(-1, -4, 3) * y.chunk(2)[1],
}


@pytest.mark.parametrize("name", SAME_AS_TORCH)
def test_same_as_torch(name):
    fn, args = SAME_AS_TORCH[name], (randn(2, 3, 6), randn(6))
    torch.testing.assert_close(run(fn, fn, *args), fn(*args))


def test_halves_compute_in_float32_and_round_only_where_told():
    x = torch.tensor([1.0, 300.0], dtype=torch.float16, device=DEVICE)
    assert run(lambda x: x * x / x, lambda x: (x.float() * x / x).half(), x).tolist() == [1.0, 300.0]
    assert run(lambda x: (x * x).to(x.dtype) / x, lambda x: x * x / x, x).tolist() == [1.0, torch.inf]


def test_narrow_integers_do_not_overflow():
    x = torch.tensor([100, -128], dtype=torch.int8, device=DEVICE)
    assert run(lambda x: x * x, lambda x: x.int() * x, x).tolist() == [10000, 16384]


@pytest.mark.parametrize(
    "fn",
    [
        lambda n, where: n * 0.5,
        lambda n, where: n / n,
        lambda n, where: where(n > 1, 1.0, 0.0),
        lambda n, where: where(n > 1, n, 0.5),
    ],
)
def test_integers_with_floats_never_become_float64(fn):
    def checked(n):
        assert fn(n, where).dtype is torch.float32
        return fn(n, where)

    run(checked, lambda n: fn(n, torch.where), torch.tensor([1, 2], device=DEVICE))


def test_iota_and_where():
    x = randn(4, 5)
    assert torch.equal(run(lambda x: where(iota(x, 0) >= iota(x, -1), x, 0.0), torch.tril, x), x.tril())


def test_cat():
    x, y = randn(2, 3, dtype=torch.bfloat16), randn(4, 3)
    eager = lambda x, y: torch.cat([x, y * 2], 0)
    assert torch.equal(run(lambda x, y: cat([x, y * 2], -2), eager, x, y), eager(x, y))


@pytest.mark.parametrize("index", [[2, 0, 2], [[1, 0, 3], [3, 3, 2]]])
def test_index_select_takes_an_index_of_any_rank(index):
    table, index = randn(4, 5), torch.tensor(index, device=DEVICE)
    eager = lambda table, index: table[index]
    assert torch.equal(run(lambda table, index: table.index_select(0, index), eager, table, index), table[index])


def test_lists_dtypes_and_several_results():
    @torch.library.custom_op(unique_name(), mutates_args=())
    def op(parts: list[torch.Tensor], *, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        return (parts[0] + parts[1]).to(dtype).float(), parts[0] * 2

    op.register_fake(lambda parts, *, dtype: (torch.empty_like(parts[0]), torch.empty_like(parts[0])))

    @formula
    def translator(parts, *, dtype):
        assert dtype is torch.bfloat16
        return (parts[0] + parts[1]).to(dtype), parts[0] * 2

    thunder_ext.register(op, translator)
    fn, args = lambda x, y: op([x, y], dtype=torch.bfloat16), (randn(5), randn(5))
    jitted = jit(fn)
    torch.testing.assert_close(jitted(*args), fn(*args), rtol=0, atol=0)
    testing.assert_fused(jitted, op)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "Choose between values with where"),
        (lambda x: x.chunk(2)[0], "size 5 does not split into 2"),
        (lambda x: x + x.sum(2, keepdim=True), "dimension 2 is out of range"),
        (lambda x: x.narrow(1, 3, 5), "exceeds dimension size"),
        (lambda x: x.reshape([7]), "invalid for input of size 20"),
    ],
)
def test_mistakes_point_at_the_formula(fn, message):
    with pytest.raises(TranslationError, match=message) as caught:
        run(fn, torch.clone, randn(4, 5))
    assert "test_formula.py" in str(caught.value)
