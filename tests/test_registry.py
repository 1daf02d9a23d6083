"""Registering, refusing to register, and undoing it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import thunder
import torch
from thunder.core import jit_ext
from thunder.torch import _torch_to_thunder_function_map, custom_op

import thunder_ext
from tests.support import DEVICE, assert_like_eager, define, jit, launches, randn, unique_name
from thunder_ext import RegistrationError
from thunder_ext.testing import assert_fused, assert_not_fused
from thunder_ext.translators import formula


def tables():
    return [list(table.items()) for table in (jit_ext._general_jit_lookaside_map, _torch_to_thunder_function_map)]


def scale_op(**options):
    return define("(Tensor x, float by, bool flag=False) -> Tensor", lambda x, by, flag=False: x * by, **options)


def overloaded():
    name = unique_name()
    define("(Tensor x) -> Tensor", torch.neg, name=f"{name}.one")
    return define("(Tensor x, Tensor y) -> Tensor", torch.add, name=f"{name}.two").overloadpacket


def without_fake():
    return torch.library.custom_op(unique_name(), torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")


REFUSALS = {
    "unknown op": (lambda: ["aten::tanhh"], {}, "aten::tanhh is an unknown op.*Did you mean aten::tanh"),
    "unknown overload": (lambda: ["aten::tanh.nope"], {}, "unknown op"),
    "not a name": (lambda: ["tanh"], {}, 'Write it as "ns::name"'),
    "not an op": (lambda: [print], {}, "is not an op"),
    "ambiguous": (lambda: [overloaded()], {}, r'is ambiguous.*"scratch::op\d+.one", "scratch::op\d+.two"'),
    "no fake": (lambda: [scale_op(fake=False)], {}, r"scratch::op\d+ has no fake kernel.*register_fake"),
    "no fake for custom_op": (lambda: [without_fake()], {}, "has no fake kernel"),
    "too few": (
        lambda: [scale_op(), lambda x, *, fd, lc_to_nv_map: x],
        {},
        r"no place for 'by'.*\(x, by, flag, \*, fd,",
    ),
    "too many": (lambda: [scale_op(), lambda x, by, flag, more, *, fd, lc_to_nv_map: x], {}, "missing.*'more'"),
    "no fd": (lambda: [scale_op(), lambda x, by: x], {}, r"translator <lambda> \(.*test_registry.py:\d+\).*'fd'"),
    "checker": (lambda: [scale_op(), None, lambda x: True], {}, "The checker .* does not fit"),
    "reference": (lambda: [scale_op()], {"reference": lambda x: x}, "The reference .* does not fit"),
    "not callable": (lambda: [scale_op(), 3], {}, "must be a function, not int"),
    "backward": (lambda: [scale_op()], {"backward": "fast"}, '"original" or "fused"'),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_is_clear_and_changes_nothing(case):
    make_args, kwargs, message = REFUSALS[case]
    args, before = make_args(), tables()
    with pytest.raises(RegistrationError, match=message):
        thunder_ext.register(*args, **kwargs)
    assert tables() == before


@pytest.mark.parametrize(("module", "version"), [(torch, "2.13.0"), (torch, "2.1.0"), (thunder, "0.2.6")])
def test_an_unsupported_version(monkeypatch, module, version):
    op = scale_op()
    monkeypatch.setattr(module, "__version__", version)
    with pytest.raises(RegistrationError, match=f"{version} is an unsupported version: thunder_ext needs"):
        thunder_ext.register(op)


def test_a_second_registration_is_refused_and_the_first_stands(way):
    op = scale_op()
    way.register(op, lambda x, by: x * by)
    with pytest.raises(RegistrationError, match=r"already registered, at .*conftest.py:\d+. Call remove"):
        thunder_ext.register(op.name(), reference=lambda x, by: x)
    fn = lambda x: op(x, 2.0)
    jitted = jit(fn)
    assert_like_eager(jitted, fn, randn(3))
    way.verify(jitted)


def test_the_two_call_form_refuses_a_foreign_symbol_and_a_second_translator():
    translator = lambda x, by, *, fd, lc_to_nv_map: fd.ops.mul(lc_to_nv_map[x], by)
    with pytest.raises(RegistrationError, match="not the symbol of a registered op"):
        thunder_ext.register_nvfuser_translator(thunder.torch.sin, translator)
    op = scale_op()
    symbol = thunder_ext.register_custom_op(op)
    thunder_ext.register_nvfuser_translator(symbol, translator)
    with pytest.raises(RegistrationError, match="already has a translator"):
        thunder_ext.register_nvfuser_translator(symbol, translator)
    thunder_ext.unregister(op)
    thunder_ext.register(op)


def test_remove_restores_the_tables_and_compiled_functions_keep_working(way):
    op, before = scale_op(), tables()
    fn = lambda x: op(x, 2.0).sin()
    with way.register(op, lambda x, by: x * by) as registration:
        jitted = jit(fn)
        jitted(randn(3, 3))
    registration.remove()
    assert tables() == before
    assert_like_eager(jitted, fn, randn(3, 3))
    way.verify(jitted)
    with pytest.raises(NotImplementedError):
        jit(fn)(randn(3))


@pytest.mark.nvfuser
def test_a_function_keeps_its_translator_when_the_op_gets_another():
    op = scale_op()
    with thunder_ext.register(op, reference=lambda x, by: x * by):
        old = jit(lambda x: op(x, 2.0))
        old(randn(3, 3))
    with thunder_ext.register(op, reference=lambda x, by: x + x):
        x, new = randn(3, 3), jit(lambda x: op(x, 2.0))
        torch.testing.assert_close([old(x), new(x)], [x * 2, x * 2])
    assert ["ops.add(" in thunder_ext.explain(fn).regions[0].definition for fn in (old, new)] == [False, True]


def test_remove_gives_an_op_back_to_thunders_own_hook():
    op = without_fake()
    op.register_fake(lambda x: torch.empty_like(x))
    custom_op._register_custom_op(op)
    before = tables()
    thunder_ext.register(op).remove()
    assert tables() == before
    custom_op._deregister_custom_op(op)


def test_only_functions_that_call_a_registered_op_are_touched():
    op, transforms = scale_op(), [thunder.Transform()]
    thunder_ext.register(op)
    with_op = thunder.jit(lambda x: op(x, 2.0), transforms=transforms)
    without = thunder.jit(lambda x: x * 2, transforms=transforms)
    with_op(randn(2)), without(randn(2))
    assert len(transforms) == 1
    assert "thunder_ext" in "".join(map(str, thunder.last_traces(with_op)))
    assert "thunder_ext" not in "".join(map(str, thunder.last_traces(without)))


def test_registering_and_compiling_from_several_threads(way):
    ops, before = [scale_op() for _ in range(6)], tables()

    def work(op):
        x = torch.full((4,), 3.0, device=DEVICE)
        for by in (2.0, 5.0):
            with way.register(op, lambda x, by: x * by):
                jitted = jit(lambda x, by: op(x + 1, by).relu())
                assert jitted(x, by).tolist() == [4 * by] * 4
                way.verify(jitted)

    with ThreadPoolExecutor(len(ops)) as pool:
        list(pool.map(work, ops))
    assert tables() == before


def test_of_racing_registrations_one_wins():
    op = scale_op()

    def attempt(_):
        try:
            return thunder_ext.register(op)
        except RegistrationError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert len(list(filter(None, pool.map(attempt, range(32))))) == 1


@pytest.mark.nvfuser
class TestPlugin:
    @pytest.fixture
    def model(self):
        self.known, self.unknown = scale_op(), without_fake()
        self.unknown.register_fake(lambda x: torch.empty_like(x))
        thunder_ext.register(self.known, reference=lambda x, by: x * by)
        known, unknown, packet = self.known, self.unknown, scale_op().overloadpacket
        return lambda x: known(unknown(x) + packet(x, by=3.0) + packet.default(x, 1.0), 2.0).relu()

    def test_it_runs_every_op_and_fuses_the_known(self, model):
        before = tables()
        jitted = jit(model, executors=thunder_ext.Plugin().executors())
        assert_like_eager(jitted, model, randn(3))
        assert_fused(jitted, self.known)
        assert_not_fused(jitted, self.unknown, "no translator")
        assert launches(self.known) == 0
        assert tables() == before
        assert_like_eager(plain := jit(model), model, randn(3))
        assert_not_fused(plain, self.unknown, "not registered")

    def test_under_thunder_compile(self, model):
        compiled = thunder.compile(model, plugins=[thunder_ext.Plugin()])
        assert_like_eager(compiled, model, randn(3))
        assert [call.fused for call in thunder_ext.explain(compiled).calls] == [False] * 3 + [DEVICE.type == "cuda"]

    def test_an_op_with_no_fake_kernel_runs_as_it_is(self):
        op = without_fake()
        jitted = jit(fn := lambda x: op(x.sin()).cos(), executors=thunder_ext.Plugin().executors())
        assert_like_eager(jitted, fn, randn(2))
        assert_not_fused(jitted, op, "no fake impl")


IMPORT_PROBE = """
import sys, thunder, torch
def state():
    modules = [m for name, m in sorted(sys.modules.items()) if name in names]
    values = [(m.__name__, k, id(v)) for m in modules for k, v in vars(m).items() if type(v) is not type(sys)]
    tables = thunder.core.jit_ext._general_jit_lookaside_map, thunder.torch._torch_to_thunder_function_map
    return values, [list(t.items()) for t in tables], thunder.get_default_executors(), thunder.get_always_executors()
names = {name for name in sys.modules if name.split(".")[0] in ("thunder", "torch")}
before = state()
import thunder_ext, thunder_ext.translators
assert state() == before
assert torch.cuda.is_available() or "nvfuser_direct" not in sys.modules
"""


def test_importing_patches_nothing():
    subprocess.run([sys.executable, "-W", "ignore", "-c", IMPORT_PROBE], check=True)


def test_the_families_need_no_import_of_their_own(monkeypatch):
    monkeypatch.delattr(thunder_ext, "translators")
    assert thunder_ext.translators.rms_norm.name == "rms_norm"
    assert not hasattr(thunder_ext, "translator")


def test_a_formula_that_is_given_as_a_reference_is_told_its_place():
    with pytest.raises(thunder_ext.RegistrationError, match="is a translator. Pass it as register's second"):
        thunder_ext.register(define("(Tensor x) -> Tensor", torch.neg), reference=formula(lambda x: -x))


@pytest.mark.nvfuser
def test_simulating_an_op_that_is_not_registered_gives_the_remedy():
    op = define("(Tensor x) -> Tensor", torch.neg)
    with pytest.raises(NotImplementedError, match="scratch:: is called, and is not registered. Call thunder_ext"):
        thunder_ext.testing.simulate(lambda x: op(x))(torch.ones(2))


@pytest.mark.parametrize("plain", [torch.tanh, lambda x: x.tanh()], ids=["built in", "written"])
def test_a_reference_in_the_translators_place_is_refused_at_once(plain):
    with pytest.raises(thunder_ext.RegistrationError, match="pass it as reference="):
        thunder_ext.register(define("(Tensor x) -> Tensor", torch.tanh), plain)
