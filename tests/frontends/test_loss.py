"""Cross-entropy over many classes, and the linear before it."""

import pytest
import torch
from torch.nn import functional

from tests.support import DEVICE, assert_like_eager, compiled, randn
from thunder_ext import explain
from thunder_ext.frontends.dynamo import loss as finding
from thunder_ext.runtime import loss

pytestmark = pytest.mark.nvfuser


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """The width of each gradient of the logits that has been made."""
    monkeypatch.setattr(finding, "_WORTH_IT", 1)
    monkeypatch.setattr(loss, "_LEAST_CHUNK_BYTES", 1)
    widths, gradients = [], loss.Rows.gradients

    def spy(*args):
        gradient = gradients(*args)
        return lambda *classes: (made := gradient(*classes), widths.append(made.shape[1]))[0]

    monkeypatch.setattr(loss.Rows, "gradients", spy)
    return widths


def head(**options):
    def fn(x, weight, bias, target):
        logits = functional.linear(x.tanh() / 2, weight, bias)
        return functional.cross_entropy(logits.float().view(-1, weight.shape[0]), target.flatten(), **options), logits

    return fn


def arguments(length=5, classes=100, dtype=torch.float32, trained=(True, True, True)):
    target = torch.randint(classes, (2, length), device=DEVICE)
    target[0, :3] = torch.tensor([-100, 0, classes - 1])
    shapes = (2, length, 8), (classes, 8), (classes,)
    return *(randn(*shape, dtype=dtype, grad=grad) for shape, grad in zip(shapes, trained)), target


def after_backward(fn, args, look=lambda logits: None):
    args = [x.detach().requires_grad_(x.requires_grad) for x in args]
    value, logits = fn(*args)
    seen = look(logits)
    (value * 3).sum().backward()
    return value, logits, [x.grad for x in args], seen and seen()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("trained", [(True, True, True), (True, False, False), (False, True, False)])
@pytest.mark.mostly_slow
def test_the_backward_runs_in_chunks(reduction, trained, chunks):
    runner, args = compiled(fn := head(reduction=reduction)), arguments(trained=trained)
    torch.testing.assert_close(after_backward(runner, args), after_backward(fn, args))
    assert chunks == [32, 32, 32, 4]
    assert {op.name for op in explain(runner).ops if "left out" in (op.reason or "")} == {"float", "view"}


@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision(is_autocast, chunks):
    def run(fn):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=is_autocast):
            return after_backward(fn, args)

    args = arguments(classes=128, dtype=torch.float32 if is_autocast else torch.bfloat16)
    torch.testing.assert_close(run(compiled(head())), run(head()), rtol=2e-2, atol=1e-2)
    assert chunks == [32] * 4


def test_lengths_vary(chunks):
    runner = compiled(fn := head())
    for args in map(arguments, (5, 7, 9, 4)):
        torch.testing.assert_close(after_backward(runner, args), after_backward(fn, args))
    assert len(chunks) == 16 and len(explain(runner).recompilations) == 1


def test_the_logits_have_their_own_gradient_too():
    assert_like_eager(compiled(fn := head()), fn, *arguments())


def retained(logits):
    logits.retain_grad()
    return lambda: logits.grad


def hooked(logits):
    logits.register_hook(lambda grad: grad * 2)


@pytest.mark.parametrize("look", [retained, hooked])
def test_a_gradient_of_the_logits_that_is_watched_is_made_whole(look, chunks):
    args = arguments()
    torch.testing.assert_close(after_backward(compiled(head()), args, look), after_backward(head(), args, look))
    assert chunks == [100]


def test_the_gradient_of_the_logits_can_be_asked_for():
    args = arguments()
    torch.testing.assert_close(*(torch.autograd.grad(*fn(*args)) for fn in (compiled(head()), head())))


@pytest.mark.parametrize("ignore_index", [-100, 1])
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("longest_part", [8, 40])
def test_extreme_logits(reduction, ignore_index, longest_part, chunks, monkeypatch):
    monkeypatch.setattr(loss, "_SHORTEST_PART", 8)
    monkeypatch.setattr(loss, "_LONGEST_PART", longest_part)

    def fn(logits, target):
        return functional.cross_entropy(logits, target, reduction=reduction, ignore_index=ignore_index)

    logits, runner = randn(6, 40), compiled(fn)
    logits[0, 3], logits[1, ::2], logits[2], logits[3, 5] = 1e4, -torch.inf, -1e30, torch.nan
    logits[4, :16] = -torch.inf
    for target in ([3, 3, 0, ignore_index, 39, 2], [2, 2, 0, 0, 0, 0], [ignore_index] * 6):
        assert_like_eager(runner, fn, logits.requires_grad_(), torch.tensor(target, device=DEVICE))
    assert_like_eager(runner, fn, torch.full_like(logits, -torch.inf).requires_grad_(), torch.arange(6, device=DEVICE))
    assert chunks == [40] * 4


@pytest.mark.skipif(DEVICE.type == "cuda", reason="on a GPU it is an assertion, which ends the process's use of CUDA")
@pytest.mark.parametrize("label", [100, -1])
def test_a_target_that_is_no_class_is_an_error(label):
    *given, target = arguments()
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(head())(*given, target.fill_(label))


def test_logits_that_are_written_afterwards():
    def fn(*args):
        value, logits = head()(*args)
        return value, logits.mul_(2)

    assert_like_eager(compiled(fn), fn, *arguments())


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": torch.rand(100, device=DEVICE)}])
def test_other_forms_are_torchs(options, chunks):
    assert_like_eager(compiled(fn := head(**options)), fn, *arguments())
    assert not chunks
