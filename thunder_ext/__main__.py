"""`python -m thunder_ext`: the versions, what works on this machine, and a sample op fused."""

from __future__ import annotations

import platform
import sys
import warnings

import thunder
import torch

import thunder_ext

from .upstream import nvfuser, versions


def _gate(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    return x * g.sigmoid()


def main() -> int:
    missing = nvfuser.why_missing()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    rows = {
        "thunder_ext": thunder_ext.__version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Thunder": thunder.__version__,
        "nvFuser": "not available" if missing else nvfuser.api().version(),
        "GPU": gpu or "none",
    }
    print(*(f"{name:12}{value}" for name, value in rows.items()), "", sep="\n")
    if (problem := versions.problem()) is not None:
        print(problem)
        return 1
    if missing:
        print(f"Custom ops run under thunder.jit, but nothing fuses: {missing}.\n")
    elif gpu:
        print("Custom ops fuse into nvFuser's kernels.\n")
    else:
        print(
            "With no GPU, thunder.jit runs the original ops. explain plans, and testing.simulate simulates, fusion.\n"
        )

    op = torch.library.custom_op("thunder_ext_sample::gate", _gate, mutates_args=())
    op.register_fake(lambda x, g: torch.empty_like(x))

    def sample(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        return op(x + 1, g).relu()

    x, g = torch.randn(2, 64, 64, device="cuda" if gpu else "cpu").unbind()
    warnings.simplefilter("ignore", thunder_ext.FallbackWarning)  # It was said above.
    with thunder_ext.register(op, reference=_gate):
        jitted = thunder.jit(sample) if gpu else thunder_ext.testing.simulate(sample)
        torch.testing.assert_close(jitted(x, g), sample(x, g))
    report = thunder_ext.explain(jitted)
    print(f"relu(gate(x + 1, g)) matches eager.\n{report}")
    return 0 if missing or report.calls[0].fused else 1


if __name__ == "__main__":
    sys.exit(main())
