"""Checks and times a Llama-3-8B layer and a DiT block, each way with the same custom ops."""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import json
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import thunder
import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.nn import functional

import thunder_ext

from . import ops
from .arguments import output_file
from .measuring import Timing, measure, relative_error, wall_us

MODES = ("forward", "train")
WAYS = ("eager", "compile", "fused")
# The GPU's clock swings with its power draw, by more than the ways differ. So they take many turns.
ROUNDS, CALLS = 24, 8
# Against float32. One bfloat16 rounding is about 2e-3, and a gradient has been through a few dozen.
LIMITS = {torch.bfloat16: 3e-2, torch.float32: 1e-4}

Use = Callable[[ops.Op], Callable[..., Tensor]]


class Llama(nn.Module):
    """Keys and values are repeated for their groups of queries, as in the model's own code."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        sizes = (2, 8, 64, 96, 4, 2) if small else (4, 2048, 4096, 14336, 32, 8)
        batch, tokens, width, inner, self.heads, self.groups = sizes
        self.shapes, self.head = [(batch, tokens, width)], width // self.heads
        self.attention_gain, self.mlp_gain = (nn.Parameter(1 + 0.1 * torch.randn(width)) for _ in range(2))
        self.q, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, self.groups * self.head, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)
        angles = torch.arange(tokens)[:, None, None] * 5e5 ** (-torch.arange(0, self.head, 2) / self.head)
        self.register_buffer("cos", angles.cos().repeat(1, 1, 2))
        self.register_buffer("sin", angles.sin().repeat(1, 1, 2))

    def use(self, use: Use) -> None:
        self.norm, self.rope, self.swiglu = map(use, (ops.rms_norm, ops.rope, ops.swiglu))

    def repeated(self, x: Tensor) -> Tensor:
        batch, tokens = x.shape[:2]
        spread = x.unsqueeze(3).expand(batch, tokens, self.groups, self.heads // self.groups, self.head)
        return spread.reshape(batch, tokens, self.heads, self.head).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        h = self.norm(x, self.attention_gain)
        q = self.q(h).view(batch, tokens, self.heads, self.head)
        k = self.k(h).view(batch, tokens, self.groups, self.head)
        v = self.v(h).view(batch, tokens, self.groups, self.head)
        q, k = self.rope(q, self.cos, self.sin), self.rope(k, self.cos, self.sin)
        h = functional.scaled_dot_product_attention(
            q.transpose(1, 2), self.repeated(k), self.repeated(v), is_causal=True
        )
        x = x + self.out(h.transpose(1, 2).reshape(batch, tokens, width))
        h = self.norm(x, self.mlp_gain)
        return x + self.down(self.swiglu(self.gate(h), self.up(h)))


class DiT(nn.Module):
    """DiT-XL/2 on 512 × 512 images. Its norms have no parameters: the condition gives their scales and shifts."""

    def __init__(self, small: bool) -> None:
        super().__init__()
        batch, tokens, width, self.heads = (2, 8, 32, 4) if small else (32, 1024, 1152, 16)
        self.shapes = [(batch, tokens, width), (batch, width)]
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("ones", torch.ones(width))
        self.register_buffer("zeros", torch.zeros(width))

    def use(self, use: Use) -> None:
        self.norm, self.gelu = map(use, (ops.layer_norm, ops.gelu_tanh))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        modulation = self.modulation(functional.silu(condition)).unsqueeze(1)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, -1)
        h = self.norm(x, self.ones, self.zeros) * (1 + scale) + shift
        q, k, v = self.qkv(h).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        h = functional.scaled_dot_product_attention(q, k, v)
        x = x + gate * self.out(h.transpose(1, 2).reshape(batch, tokens, width))
        h = self.norm(x, self.ones, self.zeros) * (1 + mlp_scale) + mlp_shift
        return x + mlp_gate * self.down(self.gelu(self.up(h)))


LAYERS: dict[str, type[Llama | DiT]] = {"llama3_8b_layer": Llama, "dit_block": DiT}


def _step(runner: Any, layer: nn.Module, inputs: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    """The output, and given its gradient, those of the inputs and the parameters."""
    with torch.set_grad_enabled(grad is not None):
        output = runner(*inputs)
    if grad is None:
        return [output]
    return [output.detach(), *torch.autograd.grad(output, [*inputs, *layer.parameters()], grad)]


@contextlib.contextmanager
def _runner(layer: Llama | DiT, way: str, on_gpu: bool) -> Iterator[Any]:
    used: list[ops.Op] = []
    layer.use(lambda op: used.append(op) or ops.custom_op(op))
    if way == "eager":
        yield layer
    elif way == "compile":
        yield torch.compile(layer, dynamic=False, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    else:
        # Without these two, only nvFuser generates kernels, and attention is the same kernel as in the other ways.
        others = ("cudnn", "torchcompile_xentropy")
        executors = [ex for ex in thunder_ext.Plugin(require=True).executors() if ex.name not in others]
        with contextlib.ExitStack() as stack:
            for op in used:
                stack.enter_context(thunder_ext.register(ops.custom_op(op), op.family, backward="fused"))
            yield (thunder.jit if on_gpu else thunder_ext.testing.simulate)(layer, executors=executors)


def _checked_call(chain: str, mode: str, way: str, small: bool, gpu: Any) -> tuple[Callable[[], Any], float]:
    """What to time, compiled, and its relative error against plain PyTorch in float32."""
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu else torch.float32
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        layer = LAYERS[chain](small).to(dtype)
        inputs = [torch.randn(shape, dtype=dtype, requires_grad=mode == "train") for shape in layer.shapes]
        grad = torch.randn_like(inputs[0]) if mode == "train" else None
    plain = copy.deepcopy(layer)
    plain.use(lambda op: op.formula)
    with _runner(layer, way, on_gpu) as runner:
        got = _step(runner, layer, inputs, grad)
    with gpu:
        wide = [tensor.detach().float().requires_grad_(tensor.requires_grad) for tensor in inputs]
        expected = _step(plain.float(), plain, wide, None if grad is None else grad.float())
        error = relative_error(got, [tensor.detach() for tensor in expected])
        del plain, wide, got, expected
        torch.cuda.empty_cache()
    if not error <= LIMITS[dtype]:
        raise RuntimeError(f"the relative error is {error:.2g}, above {LIMITS[dtype]}")
    return lambda: _step(runner, layer, inputs, grad), error


def _rows(
    chain: str, mode: str, ways: Sequence[str], small: bool, gpu: Any, compiled: Any
) -> tuple[list[dict[str, Any]], list[str]]:
    """One layer's ways in one mode, and a line for each that failed. Timing starts once every process has compiled."""
    ready, failures = {}, []
    for way in ways:
        try:
            ready[way] = _checked_call(chain, mode, way, small, gpu)
        except Exception as error:
            failures.append(f"{chain}, {mode}, {way}: {type(error).__name__}: {error}")
    compiled.wait()
    rows = []
    with gpu:
        times = wall_us([call for call, _ in ready.values()], CALLS, 3 if small else ROUNDS)
        for (way, (call, error)), (us, spread) in zip(ready.items(), times):
            timing = measure(call) if torch.cuda.is_available() else Timing(0.0, 0.0, (), 0)
            figures = {"us": us, "spread_us": spread, "kernels": len(timing.kernels), "peak_bytes": timing.peak_bytes}
            rows.append({"chain": chain, "mode": mode, "way": way, **figures, "error": error})
    return rows, failures


def _start_process() -> None:
    # Thunder has only the flash kernel, unless cuDNN's Python package is installed.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # The rows compile in parallel already.
    torch._inductor.config.compile_threads = 1
    torch.set_num_threads(1)


def run(
    chains: Sequence[str] = tuple(LAYERS),
    modes: Sequence[str] = MODES,
    ways: Sequence[str] = WAYS,
    *,
    jobs: int = 4,
    small: bool = False,
) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows, and a line for each that failed. Up to `jobs` processes compile at once, each with about 10 GB of GPU.

    Without a GPU the layers are small, nvFuser is simulated, and the times mean nothing.
    """
    on_gpu = torch.cuda.is_available()
    cases, small = list(itertools.product(chains, modes)), small or not on_gpu
    if jobs == 1 and not on_gpu:
        results = [_rows(*case, ways, small, threading.Lock(), threading.Barrier(1)) for case in cases]
    else:
        context, results = multiprocessing.get_context("spawn"), []
        with context.Manager() as manager:
            for batch in (cases[start : start + jobs] for start in range(0, len(cases), jobs)):
                shared = ways, small, manager.Lock(), manager.Barrier(len(batch))
                with ProcessPoolExecutor(len(batch), context, _start_process) as pool:
                    futures = [pool.submit(_rows, *case, *shared) for case in batch]
                for case, future in zip(batch, futures):
                    error = future.exception()
                    results.append(future.result() if error is None else ([], [f"{', '.join(case)}: {error}"]))
    return [row for rows, _ in results for row in rows], [line for _, failures in results for line in failures]


def table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [f"{'layer':17}{'mode':9}{'way':9}{'wall µs':>9}{'spread':>8}{'kernels':>9}{'peak MB':>9}{'error':>9}"]
    return "\n".join(
        lines
        + [
            f"{row['chain']:17}{row['mode']:9}{row['way']:9}{row['us']:9.0f}{row['spread_us']:8.0f}"
            f"{row['kernels']:9}{row['peak_bytes'] / 1e6:9.0f}{row['error']:9.1e}"
            for row in rows
        ]
    )


def main(arguments: Sequence[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.layers", description=__doc__)
    parser.add_argument("--chains", nargs="+", choices=list(LAYERS), default=list(LAYERS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument(
        "--jobs", type=int, default=4 if on_gpu else 1, help="processes that compile at once, at 10 GB each"
    )
    parser.add_argument("--small", action="store_true", help="tiny layers, as without a GPU")
    parser.add_argument("--json", type=output_file, help="also write the rows to this file")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    rows, failures = run(options.chains, options.modes, options.ways, jobs=options.jobs, small=options.small)
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    where = f"{torch.cuda.get_device_name()}, bfloat16" if on_gpu else "No GPU: results are checked, times mean nothing"
    print(f"{where}; torch {torch.__version__}\n{table(rows)}")
    if options.json is not None:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
