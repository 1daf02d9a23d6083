"""Every shipped binding against its op, and how bindings are found and checked."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import thunder_ext
from tests.support import DEVICE, is_being_compared, jit, randn, unique_name
from tests.translators.bound_ops import (
    BY_NAME,
    RUNS_TRITON,
    binding_of,
    call_of,
    installed,
    is_liger,
    samples_of,
    under_plugin,
)
from thunder_ext import Binding, bindings, testing, translators

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def case(name, dtype):
    marks = [*(RUNS_TRITON if is_liger(name) else [pytest.mark.nvfuser])]
    marks += [] if dtype is DTYPES[0] else [pytest.mark.slow]
    return pytest.param(name, dtype, marks=marks, id=f"{name}-{str(dtype)[6:]}")


@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "dtype"), [case(name, dtype) for name in BY_NAME for dtype in DTYPES])
@pytest.mark.mostly_slow
def test_binding_fuses_and_agrees_with_its_op(name, dtype):
    op, samples = installed(name), samples_of(name, dtype)
    assert samples
    for args, kwargs in samples:
        testing.check(op, *args, **kwargs)


@pytest.mark.parametrize("name", BY_NAME)
def test_schema_is_the_installed_one(name):
    assert binding_of(name) is not None


@pytest.mark.parametrize("name", BY_NAME)
def test_checker_accepts_every_sample(name):
    """Fitting drops a sample that the checker declines, and it would then test nothing."""
    for dtype in DTYPES:
        assert len(samples_of(name, dtype)) == len([*binding_of(name).translation.samples(dtype, DEVICE)])


@pytest.mark.slow
def test_loading_the_bindings_imports_no_other_project():
    script = """
import sys
from thunder_ext import bindings
others = ("liger_kernel", "torchao", "vllm", "torch.ao.quantization.fx._decomposed")
before = set(sys.modules)
print(len(bindings.known()), [name for name in set(sys.modules) - before if name.startswith(others)])
print([name for name in others[:3] if name in sys.modules])
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    count, *imported = printed.split()
    assert int(count) >= len(BY_NAME)
    assert imported == ["[]", "[]"]


@pytest.mark.nvfuser
def test_register_with_nothing_more_uses_the_binding():
    op = installed("quantized_decomposed::quantize_per_tensor")
    thunder_ext.register(op)
    jitted, x = jit(lambda x: op(x * 2, 0.05, 3, -128, 127, torch.int8)), randn(5, 33)
    assert torch.equal(jitted(x), op(x * 2, 0.05, 3, -128, 127, torch.int8))
    testing.assert_fused(jitted, op)


class Project:
    """Another project's RMSNorm, as one of its releases has it. It counts the calls of its kernel."""

    def __init__(self, parameters="Tensor x, Tensor weight, float eps", offset=0.0):
        self.name, self.calls = unique_name("norm"), 0

        def kernel(x, weight, eps, *others):
            self.calls += 0 if is_being_compared() else 1
            return (torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * (weight + offset)).to(x.dtype)

        self.op = torch.library.custom_op(self.name, kernel, mutates_args=(), schema=f"({parameters}) -> Tensor")
        self.op.register_fake(lambda x, *others: torch.empty_like(x))
        self.schema = f"{self.name}(Tensor x, Tensor weight, float eps) -> Tensor"

    def run(self, rows=4):
        jitted, args = under_plugin(call_of(self.op)), (randn(rows, 16), randn(16), 1e-6)
        result, calls = jitted(*args), self.calls
        torch.testing.assert_close(result, self.op(*args))
        self.calls = calls
        return jitted


@pytest.fixture
def bound(monkeypatch):
    def bind(project, translation=translators.rms_norm):
        monkeypatch.setitem(bindings.known(), project.name, [Binding(project.schema, translation)])
        return project

    return bind


@pytest.mark.nvfuser
def test_the_check_runs_once(bound):
    project = bound(Project())
    testing.assert_fused(project.run(), project.op)
    calls = project.calls
    assert calls > 0
    testing.assert_fused(project.run(rows=7), project.op)
    assert project.calls == calls


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    "parameters", ["Tensor x, Tensor weight, float eps, bool fast=False", "Tensor x, Tensor weight, float epsilon"]
)
def test_changed_schema_declines(bound, parameters):
    project = bound(Project(parameters))
    testing.assert_not_fused(project.run(), project.op, f"its binding was written for {project.schema}")


@pytest.mark.nvfuser
def test_changed_result_declines(bound):
    project = bound(Project(offset=1.0))
    testing.assert_not_fused(project.run(), project.op, "result differs from its binding's")


@pytest.mark.nvfuser
def test_binding_without_samples_declines(bound):
    project = bound(Project(), dataclasses.replace(translators.rms_norm, samples=None))
    testing.assert_not_fused(project.run(), project.op, "no samples")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package whose entry point names the `BINDINGS` of a module with this source."""

    def write(source):
        (info := tmp_path / "acme_bindings-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-bindings\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("[thunder_ext.bindings]\nacme = acme_bindings:BINDINGS\n")
        (tmp_path / "acme_bindings.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        bindings.known.cache_clear()

    yield write
    sys.modules.pop("acme_bindings", None)
    bindings.known.cache_clear()


@pytest.mark.nvfuser
def test_another_packages_entry_point_is_used(install):
    project = Project()
    testing.assert_not_fused(project.run(), project.op, "no translator")
    install(
        f"from thunder_ext import Binding, translators\nBINDINGS = [Binding({project.schema!r}, translators.rms_norm)]"
    )
    testing.assert_fused(project.run(), project.op)


def test_a_broken_entry_point_warns_and_leaves_the_others(install):
    install("raise ImportError('acme is too old')")
    with pytest.warns(thunder_ext.FallbackWarning, match="acme is too old"):
        assert set(BY_NAME) <= set(bindings.known())
