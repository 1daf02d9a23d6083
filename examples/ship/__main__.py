"""Export a model whose ops exist only in Python, build the C++ program, and have it run the package."""

import argparse
import os
import pathlib
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

import thunder_ext
from examples.triton_ops import rms_norm, swiglu
from thunder_ext import translators

WIDTH = 64


@torch.library.custom_op("ship::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, update: Tensor, decay: float) -> None:
    total.copy_(torch.from_numpy(total.numpy(force=True) * decay + update.numpy(force=True)))


class Model(nn.Module):
    """Two ops that are Triton kernels on a GPU, and one in NumPy that writes an input."""

    def __init__(self):
        super().__init__()
        self.norm = nn.Parameter(1 + 0.1 * torch.randn(WIDTH))
        self.gate_up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, total):
        update = self.down(swiglu(*self.gate_up(rms_norm(x, self.norm, 1e-6)).chunk(2, -1)))
        accumulate(total, update, 0.9)
        return x + total.tanh()


def export(device, path):
    model, rows = Model().to(device), torch.export.Dim("rows", max=4096)
    example = torch.randn(8, WIDTH, device=device), torch.randn(8, WIDTH, device=device)
    with (
        thunder_ext.register(rms_norm, translators.rms_norm),
        thunder_ext.register(swiglu, translators.swiglu),
        thunder_ext.register(accumulate, reference=lambda total, update, decay: total * decay + update),
    ):
        thunder_ext.export(model, example, path, dynamic_shapes={"x": {0: rows}, "total": {0: rows}})
    return model


@torch.no_grad()
def save_case(model, inputs, path):
    """What the program checks the package against: eager's outputs, and the inputs before and after."""
    before = [tensor.to("cpu", copy=True) for tensor in inputs]
    torch.save((before, [tensor.cpu() for tensor in (model(*inputs), *inputs)]), path)


def build_program(folder, cuda):
    # A virtual environment that is not activated has its programs beside Python.
    cmake = shutil.which("cmake", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if cmake is None:
        sys.exit("cmake was not found. Install it with `pip install cmake`.")
    source, settings = pathlib.Path(__file__).parent, [f"-DTORCH_ROOT={torch.__path__[0]}", f"-DWITH_CUDA={int(cuda)}"]
    for arguments in (["-S", source, "-B", folder, *settings], ["--build", folder]):
        finished = subprocess.run([cmake, *arguments], capture_output=True, text=True)
        if finished.returncode:
            needs = "a C++17 compiler and make" + ", and the CUDA toolkit that torch was built with" * cuda
            sys.exit(f"{finished.stdout}{finished.stderr}\nThe program did not build. It needs {needs}.")
    return folder / "run_package"


def main():
    parser = argparse.ArgumentParser(prog="python -m examples.ship", description=__doc__)
    parser.add_argument("--folder", type=pathlib.Path, default="build/ship", help="for the files (default: build/ship)")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    package, case = folder / "model.pt2", folder / "case.pt"

    print(f"Exporting for {device}, and building the C++ program.", flush=True)
    with ThreadPoolExecutor() as pool:
        program = pool.submit(build_program, folder, device == "cuda")
        try:
            model = export(device, package)
        except thunder_ext.ExportError as error:
            return str(error)
    # Another number of rows than the export saw.
    save_case(model, [torch.randn(21, WIDTH, device=device) for _ in range(2)], case)
    command = [program.result(), package, case]
    print("$", *command, flush=True)
    return subprocess.run(command).returncode


if __name__ == "__main__":
    sys.exit(main())
