"""thunder_ext's pytest plugin.

pytest loads it at every start, in every project of the environment. So torch and thunder_ext are imported only by the
tests that ask for a fixture or carry the marker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import torch


def pytest_configure(config: pytest.Config) -> None:
    # Not plain `gpu`, which other suites have with their own meaning.
    config.addinivalue_line("markers", "thunder_gpu: skipped unless there is a CUDA device and nvFuser")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("thunder_gpu") is not None and (reason := _why_no_gpu()) is not None:
        pytest.skip(f"needs real nvFuser, but {reason}")


def _why_no_gpu() -> str | None:
    from thunder_ext.testing.kernels import why_no_gpu

    return why_no_gpu()


@pytest.fixture
def isolated_registrations() -> Iterator[None]:
    """After the test, thunder_ext's registrations are as they were before it."""
    from thunder_ext import testing

    with testing.isolated_registrations():
        yield


@pytest.fixture(scope="session")
def jit_device() -> torch.device:
    """Where the tensors for the `jit` fixture belong: the GPU if nvFuser can run, and else the CPU."""
    import torch

    return torch.device("cpu") if _why_no_gpu() else torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(scope="session")
def jit(jit_device: torch.device) -> Callable[..., Any]:
    """`thunder.jit` on a GPU, and `thunder_ext.testing.simulate` elsewhere. A failure of nvFuser is an error."""
    import thunder

    from thunder_ext import testing

    def strict_jit(fn: Any, /, **options: Any) -> Any:
        compile_with = thunder.jit if jit_device.type == "cuda" else testing.simulate
        return compile_with(fn, **{"thunder_ext_strict": True, **options})

    return strict_jit
