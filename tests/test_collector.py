import gc
import weakref

import pytest

from thunder_ext import collector


class Cycle:
    def __init__(self):
        self.itself = self


def many_objects():
    return [[] for _ in range(2 * collector._MANY_OBJECTS)]


def test_garbage_from_before_and_from_inside_is_collected_and_the_rest_is_old():
    before = Cycle()
    gc.collect(0)
    dropped = [weakref.ref(before)]
    del before
    with collector.collecting_once():
        assert not gc.isenabled()
        kept = many_objects()
        dropped.append(weakref.ref(Cycle()))
    assert gc.isenabled() and [ref() for ref in dropped] == [None, None]
    assert any(each is kept for each in gc.get_objects(2))


def test_what_the_program_has_frozen_stays_so():
    gc.freeze()
    try:
        with collector.collecting_once():
            kept = many_objects()
        assert gc.get_freeze_count() > len(kept)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("was_on", [True, False])
def test_the_switch_is_left_as_it_was_after_an_error(was_on):
    (gc.enable if was_on else gc.disable)()
    try:
        with pytest.raises(KeyboardInterrupt), collector.collecting_once():
            raise KeyboardInterrupt
        assert gc.isenabled() == was_on
    finally:
        gc.enable()
