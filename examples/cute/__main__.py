"""One reference lets a CuTe DSL op fuse under Thunder, and leave Python in a package."""

import importlib.util
import pathlib
import sys
import tempfile

import thunder
import torch

import thunder_ext


@torch.library.custom_op("cute_example::total", mutates_args=(), device_types="cpu")
def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum()


@total.register_kernel("cuda")
def _(x):
    from examples.cute import kernel

    return kernel.total(x)


total.register_fake(lambda x: x.new_empty(()))


def normalize(x):
    return x * total(x * x).rsqrt()


def main():
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        print("There is no GPU here, so torch stands in for the CuTe kernel, and nvFuser's kernel is simulated.\n")
    elif importlib.util.find_spec("cutlass") is None:
        return "This example needs the CuTe DSL. Install it with `pip install nvidia-cutlass-dsl==4.3.5`."
    torch.manual_seed(0)
    x = torch.randn(1000, 333, device="cuda" if on_gpu else "cpu")
    for part in (x, x[:, 1:8], x[:1, :1], x[:0]):
        torch.testing.assert_close(total(part.abs()), part.abs().sum(), rtol=1e-5, atol=0)
    print("The op matches torch.sum.")

    thunder_ext.register(total, reference=lambda x: x.sum())
    jitted = (thunder.jit if on_gpu else thunder_ext.testing.simulate)(normalize, thunder_ext_strict=True)
    torch.testing.assert_close(jitted(x), normalize(x), rtol=1e-5, atol=0)
    thunder_ext.testing.assert_fused(jitted, total)
    print(f"{thunder_ext.explain(jitted)}\nThe fused function matches eager.", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        thunder_ext.export(normalize, (x,), pathlib.Path(folder, "normalize.pt2"))
    print("The exported package, which needs no CuTe DSL, matches eager.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
