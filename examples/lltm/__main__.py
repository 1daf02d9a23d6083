"""Build the op, train the same model in each way, and time a step."""

import argparse
import sys

import thunder
import torch
from thunder.transforms.cudagraph import CUDAGraphTransform
from torch.nn import functional
from torch.utils.benchmark import Timer

import thunder_ext
from examples.lltm import extension
from examples.lltm.model import LLTM, plain_gates
from thunder_ext import translators
from thunder_ext.testing import assert_fused, assert_not_fused, simulate

BATCH, FEATURES, WIDTH, UPDATES = 16, 32, 128, 20


def as_it_is(model, sequence):
    return model


def graphed(model, sequence):
    return torch.cuda.make_graphed_callables(model, (sequence.clone(),))


def under_thunder(backward, *, jit=thunder.jit, graphs=False):
    def prepare(model, sequence):
        jitted = jit(model, transforms=[CUDAGraphTransform()] if graphs else [], thunder_ext_strict=True)
        with thunder_ext.register("lltm::gates", translators.lltm_gates, backward=backward):
            jitted(sequence).sum().backward()
        report = thunder_ext.explain(jitted)
        if sequence.is_cuda or jit is simulate:
            assert_fused(report, "lltm::gates")
            assert {call.backward for call in report.calls} == {backward}, report
        else:
            assert_not_fused(report, "lltm::gates")
        return jitted

    return prepare


def fused_and_graphed(model, sequence):
    return graphed(under_thunder("fused")(model, sequence), sequence)


def ways(on_gpu):
    """Each name, with the gates that the model calls and what is done to the model."""
    op = torch.ops.lltm.gates
    yield "eager", plain_gates, as_it_is
    yield "extension", op, as_it_is
    if on_gpu:
        yield "fused, own backward", op, under_thunder("original")
        yield "fused, fused backward", op, under_thunder("fused")
        yield "extension, make_graphed_callables", op, graphed
        yield "fused, make_graphed_callables", op, fused_and_graphed
        yield "fused, CUDAGraphTransform", op, under_thunder("fused", graphs=True)
    else:
        yield "thunder.jit, C++ kernel", op, under_thunder("original")
        yield "simulated fusion, own backward", op, under_thunder("original", jit=simulate)
        yield "simulated fusion, fused backward", op, under_thunder("fused", jit=simulate)


def step(model, run, sequence):
    """The task is to tell the sequence's mean."""
    model.zero_grad()
    loss = functional.mse_loss(run(sequence), sequence.mean(0))
    loss.backward()
    return loss.detach()


def train(model, run, sequences):
    """The losses, and how far each parameter has moved."""
    start = [parameter.detach().clone() for parameter in model.parameters()]
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1.0), []
    for sequence in sequences:
        losses.append(step(model, run, sequence).item())
        optimizer.step()
    return losses, [parameter.detach() - first for parameter, first in zip(model.parameters(), start)]


def main():
    parser = argparse.ArgumentParser(prog="python -m examples.lltm", description=__doc__)
    parser.add_argument("--length", type=int, default=8, help="steps in a sequence (default: 8)")
    parser.add_argument("--build-only", action="store_true", help="print the library's path, and stop")
    options = parser.parse_args()
    if options.length < 1:
        parser.error("--length has to be at least 1")
    try:
        library = extension.load()
    except extension.BuildError as error:
        return str(error)
    if options.build_only:
        print(library)
        return 0

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, float32")
    print(f"{options.length} steps, batch {BATCH}, {FEATURES} features, width {WIDTH}; {UPDATES} updates\n")
    print(f"{'':36}{'loss':16}{'error':9}forward and backward, wall time")
    torch.manual_seed(0)
    sequences = torch.randn(UPDATES, options.length, BATCH, FEATURES, device=device)
    expected, worst = None, 0.0
    for name, gates, prepare in ways(on_gpu):
        torch.manual_seed(1)
        model = LLTM(gates, FEATURES, WIDTH).to(device)
        run = prepare(model, sequences[0])
        losses, moved = train(model, run, sequences)
        expected = expected or moved
        errors = torch.stack([(ours - eager).norm() / eager.norm() for ours, eager in zip(moved, expected)])
        error = errors.nan_to_num(nan=torch.inf).max().item()
        worst, time = max(worst, error), "not timed"
        if not name.startswith("simulated"):
            names = {"step": step, "model": model, "run": run, "sequence": sequences[0]}
            timing = Timer("step(model, run, sequence)", globals=names).blocked_autorange(min_run_time=1)
            time = f"{timing.median * 1e6:6.0f} µs ± {timing.iqr * 1e6 / 2:.0f}"
        print(f"{name:36}{losses[0]:.3f} -> {losses[-1]:.3f}  {error:<9.0e}{time}", flush=True)
    print("\nThe error is that of the parameters' change over the training, relative to eager's.")
    return 0 if worst < 1e-4 else "A way of running the model does not train as eager does."


if __name__ == "__main__":
    sys.exit(main())
