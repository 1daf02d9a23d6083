"""At its first call an op is compared with its original, and a region with its ops. A mismatch never gets out."""

import warnings

import pytest
import thunder
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import thunder_ext
from tests.support import DEVICE, assert_like_eager, compiled, define, jit, launches, randn, save_inputs
from thunder_ext import explain, translators
from thunder_ext.kernels import confirming, making
from thunder_ext.planning import sides
from thunder_ext.translators import formula

pytestmark = pytest.mark.nvfuser
UNARY, BINARY = "(Tensor x) -> Tensor", "(Tensor x, Tensor weight) -> Tensor"


@pytest.fixture(autouse=True)
def _not_strict(monkeypatch):
    monkeypatch.delenv("THUNDER_EXT_STRICT")


@pytest.fixture(params=[compiled, jit], ids=["backend", "jit"])
def front(request):
    return request.param


def leaky(slope=0.1):
    backward = lambda ctx, grad: torch.where(ctx.saved_tensors[0] > 0, grad, grad * 0.2)
    op = define(UNARY, lambda x: functional.leaky_relu(x, 0.2), backward=backward, setup_context=save_inputs)
    thunder_ext.register(op, reference=lambda x: functional.leaky_relu(x, slope))
    return op


def warned_by(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(w.message) for w in caught if w.category is thunder_ext.FallbackWarning]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.mostly_slow
def test_a_wrong_reference_runs_its_original_from_the_first_call_on(front, grad):
    wrong, right = leaky(), leaky(0.2)
    fn = lambda x: right(wrong(x - 0.5).sin()).exp()
    runner = front(fn)

    def run():
        for rows in (4, 4, 5, 6):
            assert_like_eager(runner, fn, randn(rows, 8, grad=grad))
            assert (launches(wrong), launches(right)) == (1, 0)
            first, second = explain(runner).calls
            assert (first.fused, second.fused, second.unconfirmed) == (False, True, None)
            assert "its reference disagrees with the original: output 0 differs at" in first.reason
            assert "Correct the reference" in first.remedy

    (message,) = warned_by(run)
    assert f"{wrong.name()} at {__file__}:{fn.__code__.co_firstlineno}" in message
    assert " is expected" in message


@pytest.mark.parametrize("option", ["strict", "require"])
def test_a_mismatch_is_an_error_every_time_if_fusion_is_demanded(option):
    op = leaky()
    runner = compiled(lambda x: op(x) + 1, **{option: True})
    for _ in range(2):
        with pytest.raises(thunder_ext.CompilationError, match=f"{op.name()} at .*disagrees.*Correct the reference"):
            runner(randn(4, 8))


def normed(x, eps=1e-6):
    return x * (x.square().mean(-1, True) + eps).rsqrt()


HIDDEN = {
    "a batch of zeros": (lambda x, w: x.relu() * w, lambda x, w: x.abs() * w, 0.0, None),
    "a positive batch": (lambda x, w: x.relu() * w, lambda x, w: x * w, 0.5, None),
    "a weight of zeros": (lambda x, w: x + w, lambda x, w: x - w, None, 0.0),
    "a gain of ones": (lambda x, w: x * w, lambda x, w: x / w, None, 1.0),
    "an eps": (lambda x, w: normed(x) * w, lambda x, w: normed(x, 2e-6) * w, None, None),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_mistake_that_the_first_values_hide_is_found(name):
    kernel, reference, *constants = HIDDEN[name]
    op = define(BINARY, kernel)
    thunder_ext.register(op, reference=reference)
    first = [x if c is None else x.fill_(c) for x, c in zip((randn(4, 64), randn(64)), constants)]
    runner = compiled(fn := lambda x, w: op(x, w) + 1)
    with pytest.warns(thunder_ext.FallbackWarning, match="on (other|small) values"):
        runner(*first)
    assert_like_eager(runner, fn, randn(4, 64) / 1000, randn(64))


def test_a_mistake_that_the_first_size_hides_is_found():
    op = define(UNARY, lambda x: x.mean(0))
    thunder_ext.register(op, reference=lambda x: x.sum(0) / 8)
    runner = compiled(fn := lambda x: op(x).sin(), dynamic=True)
    assert not warned_by(lambda: runner(randn(8, 3)))
    assert len(warned_by(lambda: [assert_like_eager(runner, fn, randn(n, 3)) for n in (9, 8, 10)])) == 1


def test_an_original_is_not_given_values_outside_its_domain():
    seen = []

    def kernel(x):
        seen.append(x.min().item())
        return x.log()

    op = define(UNARY, kernel, fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x.log())
    compiled(lambda x: op(x) + 1)(randn(64).abs())
    assert len(seen) == 2
    assert min(seen) > 0


@pytest.mark.parametrize("with_effect", [False, True])
def test_a_wrong_write_and_what_came_before_it_happen_once(front, with_effect):
    op = define("(Tensor(a!) total, Tensor x) -> ()", lambda total, x: (total.add_(x), None)[1])
    thunder_ext.register(op, reference=lambda total, x: x)
    thunder_ext.register(other := define(UNARY, torch.neg))

    def fn(count, total, x):
        count.add_(1)
        op(total, other(x) if with_effect else x.sin())
        return total * 2

    runner = front(fn)

    def run():
        for _ in range(2):
            assert_like_eager(runner, fn, randn(3), randn(4, 4), randn(4, 4))
            assert (launches(op), launches(other)) == (1, with_effect)

    (message,) = warned_by(run)
    assert "the new `total`" in message


def straight_through():
    backward = lambda ctx, grad: torch.from_numpy(grad.cpu().numpy().copy()).to(grad.device)
    op = define(UNARY, lambda x: x.clamp(-1, 1), backward=backward)
    thunder_ext.register(op, reference=lambda x: x.clamp(-1, 1), backward="fused")
    return op


@pytest.mark.parametrize("around", [lambda fn, x: fn(x), lambda fn, x: checkpoint(fn, x, use_reentrant=False)])
def test_a_wrong_fused_backward_gives_way_in_that_very_call(front, around):
    op = straight_through()

    def fn(count, x):
        count.add_(1)
        return around(lambda x: op(x * 2).sin(), x)

    runner = front(fn)
    (message,) = warned_by(lambda: assert_like_eager(runner, fn, randn(3), randn(4, 8, grad=True)))
    (call,) = explain(runner).calls
    assert "the gradient of `x`" in message
    assert (call.fused, call.backward) == (True, "original")
    assert "its fused backward disagrees" in call.backward_reason


def test_the_first_call_draws_what_a_later_one_does():
    wrong, right = leaky(), leaky(0.2)
    runner, x = compiled(lambda x: wrong(right(functional.dropout(x, 0.5)) @ x)), randn(8, 8)

    def seeded():
        torch.manual_seed(3)
        return runner(x), torch.rand(3, device=DEVICE), torch.rand(3)

    with pytest.warns(thunder_ext.FallbackWarning):
        first = seeded()
    torch.testing.assert_close(first, seeded())
    assert explain(runner).regions[0].unconfirmed == "it draws random numbers"


def test_equal_layers_are_compared_once_and_later_calls_not_at_all():
    calls = []
    op = define(UNARY, lambda x: (calls.append(1), x.sin())[1], fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x.sin())

    def count(layers):
        def fn(x, w):
            for _ in range(layers):
                x = (op(x @ w) + 1).tanh()
            return x

        runner = compiled(fn)
        for _ in range(2):
            calls.clear()
            runner(randn(4, 4), randn(4, 4))
            yield len(calls)

    first, later = count(60)
    # Four sets of values, and once more for each of the other distinct regions.
    assert 4 <= first <= 7
    assert later == 0


def test_an_original_that_cannot_run_is_unconfirmed(front):
    def kernel(x):
        raise NotImplementedError("only on another GPU")

    op = define(UNARY, kernel, fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x.sin())
    runner, x = front(lambda x: op(x) + 1), randn(4)
    assert not warned_by(lambda: torch.testing.assert_close(runner(x), x.sin() + 1))
    assert "unconfirmed: its original cannot run here" in explain(runner).to_text(width=300)
    assert "only on another GPU" in explain(runner).calls[0].unconfirmed


def test_a_comparison_that_lacks_memory_is_skipped(monkeypatch):
    def lacking(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(sides, "evaluate", lacking)
    monkeypatch.setattr(confirming, "evaluate", lacking)
    op = leaky(0.2)
    assert_like_eager(runner := compiled(fn := lambda x: op(x) + 1), fn, randn(4))
    report = explain(runner)
    assert "memory" in report.calls[0].unconfirmed
    assert "memory" in report.regions[0].unconfirmed


@pytest.mark.parametrize("strict", [False, True])
def test_a_region_with_one_bad_row_runs_unfused(monkeypatch, strict):
    finished = making.Maker._finished

    def spoiled(self, way, *rest):
        def run(args):
            (result,) = way.run(args)
            return [result.index_fill(0, torch.tensor(777, device=DEVICE), 0)]

        return way and finished(self, making.dataclasses.replace(way, run=run), *rest)

    monkeypatch.setattr(making.Maker, "_finished", spoiled)
    runner, x = compiled(fn := lambda x: x.sin() * 2, strict=strict), randn(32768, 4)
    expected = pytest.raises(thunder_ext.CompilationError) if strict else pytest.warns(thunder_ext.FallbackWarning)
    with expected as caught:
        assert_like_eager(runner, fn, x)
    message = str(caught.value if strict else caught.pop(thunder_ext.FallbackWarning).message)
    assert f"gave other results than torch for a region of built-in ops at {__file__}" in message
    assert "at [777, " in message


def test_a_translator_that_is_wrong_only_beside_its_neighbours_is_found():
    op = define(UNARY, torch.sin)
    translator = lambda x: x.sin() if thunder_ext.largest_magnitude(x.value, x.fd) > 1 else x
    thunder_ext.register(op, formula(translator))
    fn = lambda x: op(x.tanh())
    with pytest.warns(thunder_ext.FallbackWarning, match="gave other results"):
        assert_like_eager(compiled(fn), fn, randn(64))


def test_an_error_at_run_time_is_eagers_and_repeats_no_write(front):
    op = leaky(0.2)

    def fn(a, b):
        a.add_(op(torch.ones_like(a)))
        b.add_(1)

    a = torch.zeros(4, device=DEVICE)
    with warnings.catch_warnings(), pytest.raises(RuntimeError, match="more than one element"):
        warnings.simplefilter("error", thunder_ext.FallbackWarning)
        front(fn)(a, randn(1).expand(4))
    assert a.tolist() == [1] * 4


def test_under_thunders_interpreter_a_mismatch_runs_unfused_or_raises():
    class Rewriting(thunder.Transform):
        def transform_module(self, module):
            pass

    wrong, clamp = leaky(), straight_through()
    fn = lambda x: wrong(x).sin()
    with pytest.warns(thunder_ext.FallbackWarning, match="disagrees"):
        assert_like_eager(jit(fn, transforms=[Rewriting()]), fn, randn(8, grad=True))
    with pytest.warns(thunder_ext.FallbackWarning), pytest.raises(thunder_ext.CompilationError, match="backward"):
        jit(lambda x: clamp(x * 3), transforms=[Rewriting()])(randn(8, grad=True))


def test_the_wrong_family_is_found():
    op = define(BINARY, lambda x, weight: normed(x) * (1 + weight))
    thunder_ext.register(op, translators.rms_norm.fix(eps=1e-6))
    fn = lambda x, weight: op(x + 1, weight)
    with pytest.warns(thunder_ext.FallbackWarning, match="its translator disagrees"):
        assert_like_eager(compiled(fn), fn, randn(4, 8), randn(8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scale", [1, 4, 100])
def test_a_wrong_eps_is_found_at_any_precision_and_scale(dtype, scale):
    op = define(UNARY, lambda x: normed(x.float()).to(x.dtype))
    thunder_ext.register(op, reference=lambda x: normed(x.float(), 1e-5).to(x.dtype))
    with pytest.warns(thunder_ext.FallbackWarning, match="on small values"):
        compiled(lambda x: op(x) * 2)(randn(8, 64, dtype=dtype) * scale)


@pytest.mark.parametrize(
    "reference, first",
    [
        (lambda x, flags: x + 0, lambda: torch.ones(4, 8, dtype=torch.bool)),
        (lambda x, flags: x + 0, lambda: torch.ones(4, 8, dtype=torch.int64)),
        (lambda x, flags: -x * flags, lambda: torch.zeros(8, dtype=torch.int32)),
    ],
)
def test_a_mistake_that_constant_integers_hide_is_found(reference, first):
    op = define(BINARY, torch.mul)
    thunder_ext.register(op, reference=reference)
    with pytest.warns(thunder_ext.FallbackWarning, match="on other integers"):
        compiled(lambda x, flags: op(x, flags) + 1)(randn(4, 8), first().to(DEVICE))


@pytest.mark.parametrize(
    "reference, first, words",
    [
        (lambda x: x + 0, 0.5, "on large values"),
        (lambda x: -x.clamp(-30, 30), torch.nan, "on other values"),
        (lambda x: torch.where(x.isinf(), 30, x * 2), torch.inf, "on other values"),
    ],
)
def test_a_mistake_beyond_the_first_values_is_found(reference, first, words):
    op = define(UNARY, lambda x: x.clamp(-30, 30))
    thunder_ext.register(op, reference=reference)
    with pytest.warns(thunder_ext.FallbackWarning, match=words):
        compiled(lambda x: op(x) + 1)(randn(4, 64).fill_(first))


def doubled_unless_negative(x):
    if (x < 0).any():
        raise ValueError("it is negative")
    return x * 2


def test_values_that_the_original_refuses_raise_as_in_eager(front):
    op = define(UNARY, doubled_unless_negative, fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x * 3)
    runner = front(fn := lambda x: op(x) + 1)
    with (
        pytest.warns(thunder_ext.FallbackWarning, match="raises on these"),
        pytest.raises(ValueError, match="negative"),
    ):
        runner(-randn(4).abs())
    assert_like_eager(runner, fn, randn(4).abs())


def test_an_op_that_refuses_some_values_is_compared_on_those_that_it_takes():
    op = define(UNARY, doubled_unless_negative, fake=torch.empty_like)
    thunder_ext.register(op, reference=lambda x: x * 3)
    with pytest.warns(thunder_ext.FallbackWarning, match="on other values"):
        compiled(lambda x: op(x) + 1)(randn(4, 8).zero_())


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op_rounds", [False, True])
def test_a_narrow_cast_in_a_reference_has_to_be_the_ops_own(narrow, op_rounds):
    def original(x):
        # In another order than the reference, so that some elements round the other way.
        y = x * 0.3 * 0.7
        return y.to(narrow).float() if op_rounds else y

    op = define(UNARY, original)
    thunder_ext.register(op, reference=lambda x: (x * 0.21).to(narrow))
    runner, x = compiled(lambda x: op(x + 1) * 2), randn(256, 1024)
    assert len(warned_by(lambda: runner(x))) == (not op_rounds)
    assert [call.fused for call in explain(runner).calls] == [op_rounds]
    if not op_rounds:
        torch.testing.assert_close(runner(x), op(x + 1) * 2)
