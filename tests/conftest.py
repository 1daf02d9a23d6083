import collections
import os
import tempfile

import pytest
import torch

from thunder_ext import backend, explain, registry
from thunder_ext.upstream import nvfuser

# Named here too, so that a checkout that is not installed has it.
pytest_plugins = ["pytest_thunder_ext"]

# A region that silently ran unfused would let a test pass for the wrong reason.
os.environ["THUNDER_EXT_STRICT"] = "1"

# No test reads or fills the user's cache.
_CACHE = tempfile.TemporaryDirectory()
os.environ["THUNDER_EXT_CACHE"] = _CACHE.name

MISSING = nvfuser.why_missing()
# With many workers, each using every core is slower than each using one.
torch.set_num_threads(1)
# After each compilation Dynamo flushes the CPU's caches, only to log how long its guards take.
torch._dynamo.guards.profile_guard_manager = lambda *args: 0.0


def pytest_terminal_summary(terminalreporter):
    if MISSING:
        terminalreporter.write_line(f"The tests that need nvFuser were skipped: {MISSING}.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    counts = collections.Counter()
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker("thunder_gpu")
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            if counts[item.function] % 5:
                item.add_marker("slow")
            counts[item.function] += 1


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if MISSING and (item.get_closest_marker("nvfuser") or item.get_closest_marker("gpu")):
        if os.environ.get("THUNDER_EXT_REQUIRE_NVFUSER"):
            pytest.fail(MISSING)
        pytest.skip("needs nvFuser")


@pytest.fixture(autouse=True)
def _isolated(isolated_registrations):
    torch.manual_seed(0)
    torch.compiler.reset()
    # One that an earlier test has left alive would lend its traces and its bindings.
    backend._compilers.clear()


class Way:
    """Registers ops so that they fuse, or so that they do not, and checks that this is what happened."""

    def __init__(self, fused):
        self.fused = fused

    def register(self, op, reference, **options):
        return registry.register(op, reference=reference if self.fused else None, **options)

    def verify(self, jitted):
        report = explain(jitted)
        assert report.calls
        assert [call.fused for call in report.calls] == [self.fused] * len(report.calls), report


@pytest.fixture(params=[pytest.param(True, id="fused", marks=pytest.mark.nvfuser), pytest.param(False, id="unfused")])
def way(request):
    return Way(request.param)
