"""A transformer block with two Triton ops, which fuse with nothing registered. Run: python -m examples.demo"""

import sys

import torch
from torch import nn
from torch.nn import functional

import thunder_ext
from benchmarks.measuring import measure, relative_error
from examples.triton_ops import rms_norm, swiglu


class Block(nn.Module):
    """Like a serving model's, it takes the residual stream and the last block's update, and returns both."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = (nn.Parameter(1 + 0.1 * torch.randn(width)) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate_up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(2 * width, width, bias=False)

    def forward(self, residual, update):
        batch, length, width = residual.shape
        residual = residual + update
        qkv = self.qkv(rms_norm(residual, self.attention_norm, 1e-6))
        q, k, v = qkv.view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        residual = residual + self.out(attended.transpose(1, 2).reshape(batch, length, width))
        gate, up = self.gate_up(rms_norm(residual, self.mlp_norm, 1e-6)).chunk(2, -1)
        return residual, self.down(swiglu(gate, up))


def compiled(block, inputs, derive):
    fn = torch.compile(block, backend="thunder_ext", options={"simulate": not inputs[0].is_cuda, "derive": derive})
    fn(*inputs)
    return fn


@torch.no_grad()
def main():
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    device, (batch, length, width) = ("cuda", (8, 2048, 2048)) if on_gpu else ("cpu", (2, 16, 128))
    block = Block(width, heads=width // 64).to(device, torch.bfloat16)
    inputs = [torch.randn(batch, length, width, device=device, dtype=torch.bfloat16) for _ in range(2)]

    before = compiled(block, inputs, derive=False)
    after = compiled(block, inputs, derive=True)
    print(f"BEFORE: the ops are opaque\n{thunder_ext.explain(before)}\n")
    print(f"AFTER: what they compute is read from their Triton kernels\n{thunder_ext.explain(after)}\n")
    error = relative_error(after(*inputs), block(*inputs))
    print(f"Relative error against eager in bfloat16: {error:.1e}")

    if on_gpu:
        print(f"\n{torch.cuda.get_device_name()}, {batch * length} tokens of width {width}, one forward:")
        for name, fn in (("eager", block), ("before", before), ("after", after)):
            timing = measure(lambda fn=fn: fn(*inputs))
            own = sum(kernel.startswith(("rms_norm_kernel", "swiglu_kernel")) for kernel in timing.kernels)
            print(f"  {name:7}{len(timing.kernels):3} kernels ({own} of the ops' own) {timing.median_us:8.0f} µs")
    else:
        print("There is no GPU here, so nvFuser's kernels were simulated with torch, and nothing was timed.")
    return 0 if error < 2e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
