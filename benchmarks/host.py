"""What a call and a compilation cost the host, where the kernels are too small to hide it."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import signal
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch import Tensor
from torch.nn import functional

import thunder_ext

from . import ops
from .arguments import output_file
from .chains import CHAINS, Use
from .measuring import relative_error, wall_us
from .ways import written_out

TOKENS, HIDDEN = 16, 4096
Figures = dict[str, float]
# Each is a call to time, or a list in which the calls note times of their own.
Calls = dict[str, Callable[[], Any] | list[float]]


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _written(op: ops.Op) -> Any:
    return op.formula


def _check(got: Any, expected: Any) -> None:
    if not (error := relative_error(got, expected)) < 3e-2:
        raise ValueError(f"the relative error is {error:.2g}")


def call_time() -> Calls:
    chain = CHAINS["add_rms"]
    inputs = chain.inputs(TOKENS, HIDDEN, torch.bfloat16, "cuda")
    fused, plain = thunder.jit(chain.build(ops.registered)), thunder.jit(written_out(chain))
    _check(fused(*inputs), plain(*inputs))
    thunder_ext.testing.assert_fused(fused, ops.custom_op(ops.rms_norm))
    return {"fused op": lambda: fused(*inputs), "written out": lambda: plain(*inputs)}


def write_time() -> Calls:
    def add_(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    op = torch.library.custom_op("benchmark::add_", add_, mutates_args=["total"])
    thunder_ext.register(op, reference=lambda total, x: total + x)
    x, totals = _randn(TOKENS, HIDDEN), _randn(TOKENS, HIDDEN).repeat(2, 1, 1).unbind()
    fused, plain = (thunder.jit(lambda total, x, add=add: (add(total, x * 0.5), total.relu())[1]) for add in (op, add_))
    _check([fused(totals[0], x), totals[0]], [plain(totals[1], x), totals[1]])
    thunder_ext.testing.assert_fused(fused, op)
    return {"fused op": lambda: fused(totals[0], x), "written out": lambda: plain(totals[1], x)}


def backward_time() -> Calls:
    """Calling the original backward adds the first time, less the other two."""
    # Waking autograd's own thread takes hundreds of µs, and varies by more than is to be measured.
    torch.autograd.set_multithreading_enabled(False)
    spent: list[float] = []

    @torch.library.custom_op("benchmark::product", mutates_args=())
    def product(a: Tensor, b: Tensor) -> Tensor:
        return a * b

    def formula(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        start = time.perf_counter()
        a, b = ctx.saved_tensors
        grads = grad * b, grad * a
        spent.append((time.perf_counter() - start) * 1e6)
        return grads

    product.register_fake(torch.mul)
    product.register_autograd(formula, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    inputs, grad = [_randn(TOKENS, HIDDEN).requires_grad_() for _ in range(2)], _randn(TOKENS, HIDDEN)
    calls = {}
    for backward in ("original", "fused"):
        with thunder_ext.register(product, reference=lambda a, b: a * b, backward=backward):
            jitted = thunder.jit(lambda a, b: product(a, b).relu())
            calls[f"{backward} backward"] = call = lambda f=jitted: torch.autograd.grad(f(*inputs), inputs, grad)
            _check(call(), torch.autograd.grad(product(*inputs).relu(), inputs, grad))
    return {**calls, "the formula itself, within the first": spent}


class Layer(torch.nn.Module):
    """A norm, a rope and an activation. Without a `product` nothing stands between them."""

    def __init__(self, use: Use, product: bool) -> None:
        super().__init__()
        self.norm, self.rotate, self.activate = use(ops.rms_norm), use(ops.rope), use(ops.swiglu)
        # Unless a product mixes the channels, gains near one make a few run away, and rounding outgrows the check.
        self.gain = torch.nn.Parameter((_randn(HIDDEN) / 8 + 1) / (1 if product else 4), requires_grad=False)
        self.weight = torch.nn.Parameter(_randn(HIDDEN, HIDDEN) / 64, requires_grad=False) if product else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        h = self.norm(x, self.gain)
        q = h if self.weight is None else functional.linear(h, self.weight)
        turned = self.rotate(q.reshape(TOKENS, -1, 128), cos, sin).reshape(TOKENS, HIDDEN)
        return x + self.activate(turned, h) * 0.125


class Decoder(torch.nn.Module):
    def __init__(self, use: Use, layers: int, products: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(Layer(use, products) for _ in range(layers))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x


def _decoder_inputs() -> list[Tensor]:
    torch.manual_seed(1)
    angles = _randn(TOKENS, 1, 64).repeat(1, 1, 2)
    return [_randn(TOKENS, HIDDEN), angles.cos(), angles.sin()]


def decode_time(products: bool) -> Calls:
    inputs, plain = _decoder_inputs(), Decoder(_written, 32, products)
    fused = thunder.jit(Decoder(ops.registered, 32, products), transforms=[CUDAGraphTransform()])
    # Inductor captures first: it frees cuBLAS's workspaces, which an earlier graph of Thunder's would go on using.
    ways = {
        "torch.compile, reduce-overhead": torch.compile(plain, mode="reduce-overhead", dynamic=False),
        "fused, with CUDA graphs": fused,
    }
    expected = Decoder(_written, 32, products).float()(*(tensor.float() for tensor in inputs))
    for fn in (fn for _ in range(2) for fn in ways.values() for _ in range(3)):
        _check([fn(*inputs)], [expected])
    thunder_ext.testing.assert_fused(fused, ops.custom_op(ops.rope))
    return {name: lambda fn=fn: fn(*inputs) for name, fn in ways.items()}


def time_compilation(fused: bool, calls: int, products: bool, limit: int, seconds: Any) -> None:
    """The first call of a new model, in a process that has already compiled something else. It dies at the limit."""
    thunder.jit(CHAINS["bias_gelu"].build(ops.registered if fused else _written))(_randn(4, 8), _randn(8))
    inputs, model = _decoder_inputs(), Decoder(ops.registered if fused else _written, calls // 3, products)
    signal.alarm(limit)
    start = time.perf_counter()
    thunder.jit(model)(*inputs)
    torch.cuda.synchronize()
    seconds.value = time.perf_counter() - start
    signal.alarm(0)


CALLS: dict[str, Callable[[], Calls]] = {
    "add_rms on 16 tokens": call_time,
    "a write in place on 16 tokens": write_time,
    "a training step on 16 tokens": backward_time,
    "32 layers on 16 tokens": lambda: decode_time(products=False),
    "32 layers on 16 tokens, each with a linear": lambda: decode_time(products=True),
}
COMPILATIONS = {
    f"compiling {calls} op calls{', with linears' * products}: {'fused' if fused else 'written out'} (s)": (
        fused,
        calls,
        products,
    )
    for products, calls, fused in itertools.product((True, False), (30, 300), (True, False))
}


def _time_calls(name: str, gpu: Any, compiled: Any) -> Figures:
    try:
        calls = CALLS[name]()
    finally:
        compiled.wait()
    timed = {way: call for way, call in calls.items() if callable(call)}
    with gpu:
        found = {way: us for way, (us, _) in zip(timed, wall_us([*timed.values()], rounds=30))}
    return {f"{name}: {way} (µs)": found[way] if way in found else statistics.median(calls[way]) for way in calls}


def _time_compilations(context: Any, limit: int) -> tuple[Figures, list[str]]:
    """One that was stopped at the limit is infinite."""
    seconds = {name: context.Value("d", math.inf) for name in COMPILATIONS}
    processes = {
        name: context.Process(target=time_compilation, args=(*case, limit, seconds[name]))
        for name, case in COMPILATIONS.items()
    }
    for process in processes.values():
        process.start()
    for process in processes.values():
        process.join()
    failed = [name for name, process in processes.items() if process.exitcode not in (0, -signal.SIGALRM)]
    return {name: value.value for name, value in seconds.items() if name not in failed}, failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--limit", type=int, default=120, help="seconds until a compilation is stopped (default: 120)")
    parser.add_argument("--json", type=output_file, help="also write the figures to this file; null is over the limit")
    options = parser.parse_args()
    if options.limit < 1:
        parser.error("--limit must be at least 1")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a CUDA GPU")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(CALLS), context) as pool:
        gpu, compiled = manager.Lock(), manager.Barrier(len(CALLS) + 1)
        results = {name: pool.submit(_time_calls, name, gpu, compiled) for name in CALLS}
        figures, failures = _time_compilations(context, options.limit)
        compiled.wait()
        for name, result in results.items():
            if result.exception() is None:
                figures |= result.result()
            else:
                failures.append(f"{name}: {result.exception()!r}")
    for name, value in figures.items():
        print(f"{f'over {options.limit}' if math.isinf(value) else f'{value:.1f}':>9}  {name}")
    for failure in failures:
        print(f"FAILED: {failure}", file=sys.stderr)
    if options.json is not None:
        options.json.write_text(json.dumps({k: None if math.isinf(v) else v for k, v in figures.items()}, indent=1))
    return int(bool(failures))


if __name__ == "__main__":
    raise SystemExit(main())
