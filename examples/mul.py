"""A custom op between a linear layer and a ReLU: the forward fuses, and the backward is the op's own."""

import thunder
import torch
from torch import Tensor, nn

import thunder_ext
from thunder_ext import getnv, lcdtype_to_nvdtype


@torch.library.custom_op("my_custom_op::mul", mutates_args=())
def mul(a: Tensor, b: Tensor, c: float | None = None) -> Tensor:
    return a * b


@mul.register_fake
def _(a, b, c=None):
    return torch.empty_like(a)


def setup_context(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:2])


def backward(ctx, grad):
    a, b = ctx.saved_tensors
    return mul(grad, b), mul(grad, a), None


mul.register_autograd(backward, setup_context=setup_context)


def mul_translator(a, b, c=None, *, fd, lc_to_nv_map):
    product = fd.ops.mul(getnv(a, fd, lc_to_nv_map), getnv(b, fd, lc_to_nv_map))
    return fd.ops.cast(product, lcdtype_to_nvdtype(a.dtype))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, bias=False)

    def forward(self, x, y):
        return torch.relu(torch.ops.my_custom_op.mul(self.linear(x), y))


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("There is no GPU here, so nvFuser's kernels are simulated.\n")
    model = Model().to(device, torch.bfloat16)
    x, y = torch.randn(2, 8, 2, device=device, dtype=torch.bfloat16).unbind()

    with thunder_ext.register(mul, mul_translator):
        jitted = thunder.jit(model) if device == "cuda" else thunder_ext.testing.simulate(model)
        outputs = jitted(x, y), model(x, y)

    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), model.linear.weight) for output in outputs))
    print(thunder.last_traces(jitted)[-1], thunder.last_backward_traces(jitted)[-1], sep="\n\n")
    print(f"\n{thunder_ext.explain(jitted)}\n\nThe output and the gradient match eager.")


if __name__ == "__main__":
    main()
