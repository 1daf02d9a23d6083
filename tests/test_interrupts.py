import contextlib
import signal
import threading
import weakref

import pytest
import torch

from tests.support import assert_like_eager, compiled, define, randn
from thunder_ext import interrupts, register
from thunder_ext.testing import assert_fused_with


@pytest.fixture(autouse=True)
def pythons_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_and_drop():
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_finalizer_comes_through():
    with pytest.raises(KeyboardInterrupt), interrupts.never_dropped():
        weakref.finalize(set(), signal.raise_signal, signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_comes_through_in_place_of_an_error_that_it_caused():
    with pytest.raises(KeyboardInterrupt), interrupts.never_dropped(), interrupts.never_dropped():
        press_and_drop()
        raise AssertionError("a guard has failed")


def test_the_programs_own_handler_is_called_once_and_stays():
    calls = []
    signal.signal(signal.SIGINT, handler := lambda *args: calls.append(args))
    with interrupts.never_dropped():
        signal.raise_signal(signal.SIGINT)
    assert len(calls) == 1 and signal.getsignal(signal.SIGINT) is handler


def test_a_handler_that_is_set_inside_stays():
    with interrupts.never_dropped():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_leaves_the_handler_alone():
    seen = []
    thread = threading.Thread(target=interrupts.never_dropped()(lambda: seen.append(signal.getsignal(signal.SIGINT))))
    thread.start()
    thread.join()
    assert seen == [signal.default_int_handler]


@pytest.mark.nvfuser
@pytest.mark.parametrize("where", ["fake kernel", "checker"])
def test_a_ctrl_c_that_is_dropped_stops_a_compilation_and_the_next_call_compiles(where):
    waiting = []

    def at(place, value):
        if place == where and waiting:
            waiting.pop()()
        return value

    op = define("(Tensor x) -> Tensor", torch.neg, fake=lambda x: at("fake kernel", -x))
    register(op, checker=lambda x: at("checker", True), reference=lambda x: -x)
    runner, x = compiled(fn := lambda x: op(x.sin())), randn(4)
    waiting.append(press_and_drop)
    with pytest.raises(KeyboardInterrupt):
        runner(x)
    assert_like_eager(runner, fn, x)
    assert_fused_with(runner, op, "sin")
