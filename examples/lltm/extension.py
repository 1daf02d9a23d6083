"""Building and loading the library, with a message for each tool that is missing or does not fit."""

import functools
import os
import pathlib
import re
import shutil
import subprocess
import sys

import torch
from torch.utils import cpp_extension

HERE = pathlib.Path(__file__).parent
FOR_THE_CPU = 'or build for the CPU alone with CUDA_VISIBLE_DEVICES=""'


class BuildError(Exception):
    """The message says what to do."""


def check_host_tools():
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler.split()[0] if compiler.strip() else "") is None:
        raise BuildError(
            f"The C++ compiler `{compiler}` was not found. Install one (`apt install g++`), or set CXX to its path."
        )
    if shutil.which("ninja") is None:
        # A virtual environment that is not activated has its programs beside Python.
        if shutil.which("ninja", path=os.path.dirname(sys.executable)) is None:
            raise BuildError("ninja was not found. Install it with `pip install ninja`.")
        os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)


def cuda_toolkit():
    """The folder of a toolkit whose nvcc matches torch."""
    wanted = torch.version.cuda
    if wanted is None:
        raise BuildError(f"torch {torch.__version__} was built without CUDA. Install a CUDA build, {FOR_THE_CPU}.")
    major = wanted.split(".")[0]
    remedy = f"Install the CUDA {major} toolkit and set CUDA_HOME to its folder, {FOR_THE_CPU}."
    home = os.environ.get("CUDA_HOME") or cpp_extension.CUDA_HOME or "/usr/local/cuda"
    if not os.access(nvcc := pathlib.Path(home, "bin", "nvcc"), os.X_OK):
        raise BuildError(f"There is a GPU, but no CUDA compiler at {nvcc}. {remedy}")
    found = re.search(r"release (\d+)\.\d+", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    if found is None or found[1] != major:
        release = found[0] if found else "of an unknown release"
        raise BuildError(f"{nvcc} is {release}, and torch {torch.__version__} was built with CUDA {wanted}. {remedy}")
    # What is on the PATH may be a link or a script far from the toolkit's libraries. nvcc knows where they are.
    plan = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True).stderr
    own_folder = re.search(r"_HERE_=(.*)", plan)
    return str(pathlib.Path(own_folder[1]).parent) if own_folder else home


def build(cuda):
    """Compile what has changed, load the library, and return its path."""
    check_host_tools()
    sources = [HERE / "gates.cpp"]
    if cuda:
        cpp_extension.CUDA_HOME = cuda_toolkit()
        sources.append(HERE / "gates_cuda.cu")
    try:
        return cpp_extension.load(
            # torch's cache does not tell its own versions apart.
            re.sub(r"\W", "_", f"lltm_{'cuda' if cuda else 'cpu'}_{torch.__version__}"),
            [*map(str, sources)],
            extra_cflags=["-O2"],
            # Leaves out libtorch_python, so that a program with no Python can load the library too.
            extra_ldflags=["-Wl,--as-needed"],
            is_python_module=False,
        )
    except RuntimeError as error:
        raise BuildError(f"{error}\nThe build failed; the compiler's first error above says why.") from None


def _save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, grad_hidden, grad_new_cell):
    return torch.ops.lltm.gates_backward(grad_hidden, grad_new_cell, *ctx.saved_tensors)


@functools.cache
def load():
    """Make `torch.ops.lltm.gates` exist, with CUDA kernels if there is a GPU. Returns the library's path."""
    path = build(cuda=torch.cuda.is_available())
    torch.library.register_autograd("lltm::gates", _backward, setup_context=_save_inputs)
    return path
