"""Checkers, translators and references: what fuses, what is declined, and what is an error."""

import inspect
import traceback

import pytest
import torch
from torch.nn import functional

import thunder_ext
from tests.support import DEVICE, assert_like_eager, define, jit, launches, randn, regions
from thunder_ext import Decline, TranslationError, getnv
from thunder_ext.lowering.mirror import MAX_STEPS
from thunder_ext.testing import assert_fused, assert_not_fused

pytestmark = pytest.mark.nvfuser
BINARY = "(Tensor x, Tensor w) -> Tensor"


def multiply(x, w, *, fd, lc_to_nv_map):
    return fd.ops.mul(getnv(x, fd, lc_to_nv_map), getnv(w, fd, lc_to_nv_map))


def run(op, *args):
    fn = lambda x, *rest: op(x.sin(), *rest).relu()
    jitted = jit(fn)
    assert_like_eager(jitted, fn, *(args or (randn(4, 8), randn(8))))
    return jitted


@pytest.mark.parametrize(
    ("checker", "reason"),
    [
        (lambda x, w: True, None),
        (lambda x, w: thunder_ext.torch_dtype(x) == torch.float32 and x.shape == (4, 8), None),
        (lambda x, w: False, "returned False"),
        (lambda x, w: Decline(f"{x.shape[-1]} columns are too few"), "8 columns are too few"),
    ],
)
def test_a_checker_decides(checker, reason):
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, multiply, checker)
    jitted = run(op)
    assert_not_fused(jitted, op, reason) if reason else assert_fused(jitted, op)
    assert launches(op) == (1 if reason else 0)


def test_a_missing_cast_is_supplied():
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, multiply)
    x = randn(4, dtype=torch.bfloat16)
    jitted = jit(lambda x: op(x, x))
    torch.testing.assert_close(jitted(x), x * x)
    assert_fused(jitted, op)


def test_an_argument_that_the_translator_cannot_see_declines_the_call():
    op = define("(Tensor x, Tensor w, float? c=None) -> Tensor", lambda x, w, c=None: x * w + (c or 0))
    thunder_ext.register(op, multiply)
    assert_fused(run(op), op)
    assert_not_fused(run(op, randn(4), randn(4), 2.0), op, "`c` is given")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: randn(*[2] * 9), "rank 9, and nvFuser's limit is 8"),
        (lambda: randn(4).to(torch.float8_e4m3fnuz), "nvFuser cannot hold"),
    ],
)
def test_what_nvfuser_cannot_hold_is_declined_whatever_the_checker_says(make, reason):
    op = define("(Tensor x) -> Tensor", lambda x: x.float() + 1)
    thunder_ext.register(op, checker=lambda x: True, reference=lambda x: x.float() + 1)
    jitted, x = jit(lambda x: op(x)), make()
    torch.testing.assert_close(jitted(x), op(x))
    assert_not_fused(jitted, op, reason)


def raising(x, w, *, fd, lc_to_nv_map):
    raise ValueError("not like this")


def rejected_by_nvfuser(x, w, *, fd, lc_to_nv_map):
    return fd.ops.sum(lc_to_nv_map[x], [5])


MISTAKES = {
    raising: "raised ValueError: not like this",
    rejected_by_nvfuser: "raised RuntimeError",
    (lambda x, w, *, fd, lc_to_nv_map: None): r"returned 0 values, expected 1: the output float32\[4, 8\]",
    (lambda x, w, *, fd, lc_to_nv_map: [lc_to_nv_map[x]] * 2): "returned 2 values, expected 1",
    (lambda x, w, *, fd, lc_to_nv_map: lc_to_nv_map[w]): r"rank 1 and shape \[8\], expected rank 2 and shape \[4, 8\]",
    (lambda x, w, *, fd, lc_to_nv_map: fd.ops.permute(lc_to_nv_map[x], [1, 0])): r"shape \[8, 4\], expected .*\[4, 8\]",
    (lambda x, w, *, fd, lc_to_nv_map: x): "returned a TensorProxy, expected an nvFuser tensor",
}


@pytest.mark.parametrize("translator", MISTAKES)
def test_a_translators_mistake_is_a_short_error_that_points_at_it(translator, capfd):
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, translator)
    with pytest.raises(TranslationError, match=MISTAKES[translator]) as caught:
        run(op)
    line = translator.__code__.co_firstlineno + (translator in (raising, rejected_by_nvfuser))
    assert str(caught.value).startswith(op.name())
    assert f"{inspect.getfile(translator)}:{line}" in str(caught.value)
    assert "frame #" not in "".join([*traceback.format_exception(caught.value), *capfd.readouterr()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"translator": multiply, "checker": lambda x, w: None}, "returned None. Return True, False or Decline"),
        ({"translator": multiply, "checker": lambda x, w: 1 / 0}, "the checker .* raised ZeroDivisionError"),
        ({"reference": lambda x, w: x + w[:3]}, "the reference .* raised RuntimeError"),
        ({"reference": lambda x, w: x.sum(0)}, r"the reference .* returned rank 1"),
    ],
)
def test_a_checkers_or_references_mistake_is_an_error(options, message):
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, **options)
    with pytest.raises(TranslationError, match=message):
        run(op)


def updates_its_own_temporary(x, w):
    h = x * w
    h += 1
    return h.mul_(h.sigmoid())


def rotates(x, w):
    first, second = x.chunk(2, dim=-1)
    return (1 - torch.cat([-second, first], -1)) * w[None, ...] ** 2 / 3 + x.T.T[..., :8].clamp(min=0.1).type_as(w)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, w: functional.rms_norm(x, x.shape[-1:], w, 1e-5),
        lambda x, w: functional.layer_norm(x, x.shape[-1:], w, w).softmax(-1),
        lambda x, w: x * w if x.dtype == torch.float32 else x + w,
        lambda x, w: functional.gelu(x) * torch.arange(8, device=x.device) + torch.finfo(x.dtype).max ** 0.01,
        lambda x, w: torch.where(x > 0, x.new_ones(8), torch.tensor(0.123456789)) * w.detach(),
        lambda x, w: (x.flip(0), x * w)[1],
        updates_its_own_temporary,
        rotates,
    ],
)
@pytest.mark.mostly_slow
def test_a_reference_fuses_as_one_named_symbol(reference):
    op = define(BINARY, reference)
    symbol = thunder_ext.register(op, reference=reference).symbol
    assert regions(run(op)) == [["sin", symbol.name, "gt", "where"]]
    assert launches(op) == 0


CAPTURED = torch.ones(8, device=DEVICE)


def writes_through_a_view(x, w):
    h = x * w
    h[0] += 1
    return h


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (lambda x, w: x.flip(0) * w, "uses `flip`, which nvFuser cannot fuse"),
        (lambda x, w: x.sort().values * w, "uses `sort`"),
        (lambda x, w: x * CAPTURED, "reads a tensor in `mul` that is not one of the op's arguments"),
        (lambda x, w: x * 2 if w.sum() > 0 else x * 3, "needs the values in a tensor"),
        (lambda x, w: torch.ops.aten.mul(x, w), "uses `mul`, which Thunder cannot trace"),
        (lambda x, w: x * w + 0 * torch.rand_like(x), "draws random numbers in `rand_like`"),
        (writes_through_a_view, "writes in place with `add_`"),
    ],
)
def test_a_step_that_cannot_fuse_is_named_and_the_original_runs(reference, reason):
    op = define(BINARY, reference, fake=lambda x, w: torch.empty_like(x))
    thunder_ext.register(op, reference=reference)
    assert_not_fused(run(op), op, reason)
    assert launches(op) == 1


def test_a_reference_of_very_many_steps_is_stopped_at_the_limit():
    steps = []

    def reference(x, w):
        while True:
            steps.append(x := x + w)

    op = define(BINARY, torch.mul)
    thunder_ext.register(op, reference=reference)
    assert_not_fused(run(op), op, f"more than {MAX_STEPS} steps")
    assert len(steps) == MAX_STEPS


def test_equal_calls_ask_the_checker_once():
    asked = []
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, multiply, lambda x, w: asked.append(x.shape) is None)
    jit(lambda x: op(op(op(x, x), x)[:1], x[:1]))(randn(3))
    assert asked == [(3,), (1,)]


@pytest.mark.parametrize("reference", [torch.relu, lambda x: x.clamp_min(0), lambda x: x.clamp(0, 1)])
def test_a_reference_keeps_nan(reference):
    op = define("(Tensor x) -> Tensor", reference)
    thunder_ext.register(op, reference=reference)
    fn = lambda x: op(x)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, torch.tensor([torch.nan, -torch.inf, torch.inf, 0.5], device=DEVICE))
    assert_fused(jitted, op)


def test_a_reference_keeps_nan_through_a_relu_in_place():
    test_a_reference_keeps_nan(lambda x: (x * 2).relu_())


@pytest.mark.parametrize(
    "total",
    [
        lambda fd, x, dtype: fd.ops.sum(x, dtype),
        lambda fd, x, dtype: fd.ops.sum(x, [0], dtype=dtype),
        lambda fd, x, dtype: fd.ops.squeeze(fd.ops.sum(x, 0, 1, dtype), [0]),
        lambda fd, x, dtype: fd.ops.sum(fd.ops.cast(arg=x, dtype=dtype)),
    ],
)
def test_a_sum_with_a_dtype_casts_before_it_adds(total):
    def translator(x, *, fd, lc_to_nv_map):
        return total(fd, lc_to_nv_map[x], thunder_ext.lcdtype_to_nvdtype(torch.int64))

    op = define("(Tensor x) -> Tensor", lambda x: x.long().sum())
    thunder_ext.register(op, translator)
    fn = lambda x: op(x)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, torch.full((8,), 1.75, device=DEVICE))
    assert_fused(jitted, op)


def test_a_default_memory_format_or_layout_is_torchs_own_value():
    def scale(x, order=torch.contiguous_format, layout=torch.strided):
        return x * (2 if order == torch.contiguous_format else 3) + (layout == torch.strided)

    op = define("(Tensor x, MemoryFormat order=contiguous_format, Layout layout=strided) -> Tensor", scale)
    thunder_ext.register(op, reference=scale)
    assert_fused(run(op, randn(4)), op)


@pytest.mark.parametrize("place", ["reference", "neighbour"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_division_of_tensors_has_eagers_bits(place, dtype):
    body = (lambda x, w: x / w) if place == "reference" else (lambda x, w: -x)
    op = define(BINARY, body)
    thunder_ext.register(op, reference=body)
    fn = (lambda x, w: op(x, w)) if place == "reference" else (lambda x, w: op(x, w) / w)
    # The last divisor has no finite reciprocal.
    w = torch.tensor([41, 49, 3, torch.finfo(dtype).smallest_normal / 16], dtype=dtype, device=DEVICE)
    x = torch.arange(9, device=DEVICE)[:, None] * w
    jitted = jit(fn)
    assert torch.equal(jitted(x, w), fn(x, w))
    assert_fused(jitted, op)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize("formula", ["1 / x", "2.5 / x", "3 % x", "-3.5 % x", "7 // x", "1 - x", "2.0**x"])
def test_a_reference_may_have_a_number_on_the_left(formula, dtype):
    reference = eval(f"lambda x: {formula}")
    thunder_ext.register(op := define("(Tensor x) -> Tensor", reference), reference=reference)
    jitted = jit(fn := lambda x: op(-x))
    assert_like_eager(jitted, fn, torch.tensor([-5, -2, -1, 1, 2, 3, 8], device=DEVICE).to(dtype))
    assert_fused(jitted, op)


@pytest.mark.parametrize(
    ("reference", "values"),
    [
        (lambda x: 1 / (1 + torch.exp(-x)), [-12.0, -11.5, 1.0]),
        (lambda x: x * (x * x).mean(-1, keepdim=True).rsqrt(), [1000.0, -300.0, 2.0]),
        (lambda x: x / (x**2).sum(-1, keepdim=True).sqrt(), [1e-4, -1e-4, 5e-5]),
    ],
)
def test_a_reference_does_not_overflow_between_its_steps_in_float16(reference, values):
    op = define("(Tensor x) -> Tensor", lambda x: reference(x.float()).to(x.dtype))
    thunder_ext.register(op, reference=reference)
    jitted, x = jit(fn := lambda x: op(-x)), -torch.tensor([values], device=DEVICE).half()
    jitted(randn(1, 3, dtype=torch.float16))
    torch.testing.assert_close(jitted(x), fn(x), rtol=2e-3, atol=6e-8)
    assert_fused(jitted, op)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "reference",
    [
        pytest.param(lambda x: ((x * 37.3).float() - 100).to(x.dtype), id="a cast up"),
        pytest.param(lambda x: (x.float() * 37.3).to(x.dtype) - 100, id="a cast down"),
        pytest.param(lambda x: (x * 37.3).round() - 100, id="round"),
        pytest.param(lambda x: (x * 37.3 - 100).to(torch.int32), id="an integer result"),
    ],
)
def test_a_reference_keeps_the_rounding_at_its_casts_and_where_it_quantizes(reference, dtype):
    thunder_ext.register(op := define("(Tensor x) -> Tensor", reference), reference=reference)
    jitted, x = jit(fn := lambda x: op(-x)), -torch.linspace(2, 4, 999, device=DEVICE).to(dtype)
    assert torch.equal(jitted(x), fn(x))
    assert_fused(jitted, op)


def placed(body, place):
    """A registered op, and a function in which `body` is that op's reference or its neighbour."""
    reference = body if place == "reference" else torch.neg
    thunder_ext.register(op := define("(Tensor x) -> Tensor", reference), reference=reference)
    return op, (lambda x: op(-x)) if place == "reference" else (lambda x: body(op(x)))


@pytest.mark.parametrize("place", ["reference", "neighbour"])
@pytest.mark.parametrize(
    "extreme",
    [
        *("s.amax(-1, True)", "s.amin(-1)[:, None]", "s.max()", "s.view(8, 8, 8).amax(-1).view(64, 1)"),
        *("s.minimum(x[:1])", "s.abs().amax(-1, True)", "s.float().amax(-1, True).to(x.dtype)"),
        *("torch.where(x > 0, s, -9.0).amax(-1, True)", "(x * 0.37).amax(-1, True)"),
    ],
)
@pytest.mark.mostly_slow
def test_an_extreme_in_16_bits_is_one_of_its_elements(place, extreme):
    body = eval(f"lambda x: (s := x * 0.37, s - {extreme} == 0)[1] * x")
    op, fn = placed(body, place)
    jitted = jit(fn)
    assert torch.equal(jitted(x := randn(64, 8, dtype=torch.bfloat16)), fn(x))
    assert_fused(jitted, op)


@pytest.mark.parametrize("place", ["reference", "neighbour"])
@pytest.mark.parametrize(
    "formula",
    [
        *("s - s.clamp(max=0.25)", "s.relu() - s", "s.abs() - s", "s - torch.where(x > 0, s, -9.0)"),
        *("s - s.masked_fill(x > 0, -9.0)", "s.topk(1).values - s", "s.topk(2).values[:, :1] - s"),
        "1 - (s - (low := s.min(-1, True).values)) / (s.max(-1, True).values - low)",
        "1 - (s - (ends := s.aminmax(dim=-1, keepdim=True))[0]) / (ends[1] - ends[0])",
    ],
)
@pytest.mark.mostly_slow
def test_skipped_rounding_leaves_the_sign_of_a_difference_to_a_selected_element(place, formula):
    body = eval(f"lambda x: (s := x * 1.7, ({formula}).sign())[1]")
    op, fn = placed(body, place)
    jitted = jit(fn)
    assert torch.equal(jitted(x := randn(64, 33, dtype=torch.bfloat16)), fn(x))
    if place == "neighbour" or not any(word in formula for word in ("low", "ends", "topk(1)")):
        assert_fused(jitted, op)
    else:
        assert_not_fused(jitted, op)
