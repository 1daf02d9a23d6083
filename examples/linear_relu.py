"""An add, then linear + bias + ReLU as one custom op: where did the add go, and where did each input go?

Run: python -m examples.linear_relu [--html report.html]
"""

import argparse
import pathlib
import sys

import rich
import thunder
import torch
from torch import Tensor, nn
from torch.nn import functional

import thunder_ext
from thunder_ext import translators

ROWS, WIDTH, HIDDEN = 16384, 768, 3072


@torch.library.custom_op("example::linear_relu", mutates_args=())
def linear_relu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.linear(x, weight, bias).relu()


@linear_relu.register_fake
def _(x, weight, bias):
    return x.new_empty(*x.shape[:-1], weight.shape[0])


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)

    def forward(self, hidden, residual, mask):
        summed = hidden + residual
        return linear_relu(summed, self.up.weight, self.up.bias)


def run_and_check(model, inputs):
    jitted = thunder.jit(model)
    got = jitted(*inputs)
    exact = functional.linear(inputs[0].float() + inputs[1].float(), model.up.weight.float(), model.up.bias.float())
    ours, eager = ((y.float() - exact.relu()).abs().max().item() for y in (got, model(*inputs)))
    print(f"Largest error against float32 on {torch.cuda.get_device_name()}: {ours:.1e} fused, {eager:.1e} in eager.\n")
    return thunder_ext.explain(jitted), ours <= 2 * eager


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--html", type=pathlib.Path, metavar="FILE", help="also save the report as a page")
    page = parser.parse_args().html
    if page is not None and (page.is_dir() or not page.parent.is_dir()):
        parser.error(f"{page} cannot be written. Name a file in a folder that exists.")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = FeedForward().to(device, torch.float16)
    hidden, residual = (torch.randn(ROWS, WIDTH, device=device, dtype=torch.float16) for _ in range(2))
    inputs = hidden, residual, torch.ones(ROWS, device=device, dtype=torch.bool)

    with thunder_ext.register(linear_relu, translators.linear_relu):
        if device == "cuda":
            report, is_right = run_and_check(model, inputs)
        else:
            print("There is no GPU here, so this is the plan for one. Nothing is run.\n")
            report, is_right = thunder_ext.explain(model, *inputs), True

    rich.print(report)
    add, call = report.ops[0], report.calls[0]
    print(f"\nThe add at {add.source} runs in {add.forward[0]}.")
    if call.region in add.forward and (kernels := report.regions[0].kernel_count) is not None:
        print(f"nvFuser runs that region, with the product, the bias and the ReLU, as {kernels} kernel(s).")
    if page is not None:
        page.write_text(report.to_html(), encoding="utf-8")
        print(f"The page is in {page}.")
    return 0 if is_right and call.fused else 1


if __name__ == "__main__":
    sys.exit(main())
