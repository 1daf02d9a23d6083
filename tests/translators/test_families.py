"""Every family against an op made from its reference, and every reference against torch's own function."""

import dataclasses
import inspect
import math
import typing

import pytest
import torch
from torch.nn import functional as F

import thunder_ext
from tests.support import DEVICE, jit, randn, unique_name
from thunder_ext import Decline, explain, testing, translators
from thunder_ext.ops.operator import resolve

FAMILIES = {
    name: family for name in translators.__all__ if isinstance(family := getattr(translators, name), translators.Family)
}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HALF_ONLY = ("linear_relu", "linear_gelu")
CPU = torch.device("cpu")


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.element_size() > 1


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def completed(family, sample):
    defaults = {name: parameter.default for name, parameter in family.parameters.items()}
    return {**defaults, **sample, **family._mapping.fixed}


def calling(op):
    return lambda *args: op(*args)


def op_of(family, sample):
    """A custom op of the parameters that are not fixed, and its arguments. Its backward is autograd's."""
    arguments = completed(family, sample)
    signature = inspect.signature(family.reference, eval_str=True)
    names = [name for name in signature.parameters if name not in family._mapping.fixed]

    def compute(*args):
        results = as_tuple(family.reference(**completed(family, dict(zip(names, args)))))
        results = tuple(result.clone(memory_format=torch.contiguous_format) for result in results)
        return results if len(results) > 1 else results[0]

    def setup_context(ctx, inputs, output):
        # A dtype that equals its default arrives as a number.
        ctx.inputs = [arguments[n] if isinstance(arguments[n], torch.dtype) else x for n, x in zip(names, inputs)]

    def backward(ctx, *grads):
        args = [value.detach().requires_grad_() if is_float(value) else value for value in ctx.inputs]
        with torch.enable_grad():
            results, grads = zip(*(pair for pair in zip(as_tuple(compute(*args)), grads) if pair[0].requires_grad))
        found = iter(torch.autograd.grad(results, [*filter(is_float, args)], grads))
        return tuple(next(found) if is_float(value) else None for value in args)

    def narrowed(parameter):
        # A schema cannot say "a tensor or a number".
        if len(set(typing.get_args(parameter.annotation)) - {type(None)}) < 2:
            return parameter
        value = arguments[parameter.name]
        return parameter.replace(annotation=(torch.Tensor if value is None else type(value)) | None)

    compute.__signature__ = signature.replace(parameters=[narrowed(signature.parameters[name]) for name in names])
    op = torch.library.custom_op(unique_name(family.name), compute, mutates_args=())
    op.register_fake(compute)
    if family.backward is not None:
        op.register_autograd(backward, setup_context=setup_context)
    return op, [arguments[name] for name in names]


@pytest.mark.nvfuser
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if dtype is DTYPES[0] else [pytest.mark.slow], id=f"{name}-{str(dtype)[6:]}")
        for name in FAMILIES
        for dtype in DTYPES
    ],
)
@pytest.mark.filterwarnings("error:.*gradients were not compared")
@pytest.mark.mostly_slow
def test_family_fuses_and_agrees_with_its_op(name, dtype):
    family = FAMILIES[name]
    samples = list(family.samples(dtype, DEVICE))
    assert samples
    for sample in samples:
        check_sample(family, sample, declined=name in HALF_ONLY and dtype is torch.float32)


def check_sample(family, sample, declined):
    op, args = op_of(family, sample)
    # With a reference, a backward that cannot fuse would be replaced by a derived one, which is "fused" too.
    translation = dataclasses.replace(family.fit(resolve(op).schema), reference=None)
    thunder_ext.register(op, translation, backward="fused" if family.backward else "original")
    jitted = jit(calling(op))
    if declined:
        jitted(*args)
        testing.assert_not_fused(jitted, op, "only used for float16 and bfloat16")
        return
    testing.check(op, *args)
    if family.backward is not None and any(result.is_floating_point() for result in as_tuple(op(*args))):
        jitted(*(value.detach().requires_grad_() if is_float(value) else value for value in args))
        (call,) = explain(jitted).calls
        assert (call.fused, call.backward) == (True, "fused"), call


@pytest.mark.slow
@pytest.mark.nvfuser
@pytest.mark.parametrize("name", ["rope", "cached_rope", "packed_swiglu", "cross_entropy", "lltm_gates"])
def test_one_token_with_float32_companions(name):
    """nvFuser treats a dimension of size 1 as a broadcast, and decoding makes one of the tokens."""
    x, position = randn(1, 1, 6, dtype=torch.bfloat16), torch.tensor([2], dtype=torch.int32, device=DEVICE)
    samples = {
        "rope": {"x": x, "cos": randn(3), "sin": randn(3)},
        "cached_rope": {"x": x, "positions": position, "cos_sin_cache": randn(4, 6)},
        "packed_swiglu": {"x": x, "bias": randn(6)},
        "cross_entropy": {"logits": x[0], "target": position},
        "lltm_gates": {"gates": x[0], "cell": randn(1, 2)},
    }
    check_sample(FAMILIES[name], samples[name], declined=False)


def hf_rope(x, cos, sin, interleaved, rotary_dim):
    """As in Transformers' Llama and GPT-J."""
    width = rotary_dim or x.shape[-1]
    x, rest = x[..., :width], x[..., width:]
    if cos.shape[-1] != width:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    if interleaved:
        rotated = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        rotated = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    return torch.cat((x * cos + rotated * sin, rest), -1)


def cached_rope(x, positions, cos_sin_cache, interleaved):
    return hf_rope(x, *cos_sin_cache[positions].unsqueeze(-2).chunk(2, -1), interleaved, cos_sin_cache.shape[-1])


def rms_norm(x, weight, eps, offset, round_before_weight):
    return F.rms_norm(x, x.shape[-1:], None if weight is None else offset + weight, eps)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


def biased(x, bias):
    return x if bias is None else x + bias


def gated(gate, up, round_activation, gate_bias=None, up_bias=None, approximate=None):
    gate = biased(gate, gate_bias)
    return (F.gelu(gate, approximate=approximate) if approximate else F.silu(gate)) * biased(up, up_bias)


def packed(x, bias, **options):
    return gated(*biased(x, bias).chunk(2, -1), **options)


def cross_entropy(logits, target, softcap, **options):
    capped = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    return F.cross_entropy(capped.movedim(-1, 1), target, **options)


def lltm_gates(gates, cell):
    input_gate, output_gate, candidate = gates.chunk(3, dim=1)
    new_cell = cell + F.elu(candidate) * torch.sigmoid(input_gate)
    return torch.tanh(new_cell) * torch.sigmoid(output_gate), new_cell


TORCH = {
    "rms_norm": rms_norm,
    "add_rms_norm": lambda x, residual, **others: (rms_norm(x + residual, **others), x + residual),
    "layer_norm": layer_norm,
    "adaptive_layer_norm": lambda scale, shift, **others: layer_norm(**others) * (1 + scale) + shift,
    "gelu": lambda x, approximate: F.gelu(x, approximate=approximate),
    "bias_gelu": lambda x, bias, approximate: F.gelu(x + bias, approximate=approximate),
    "swiglu": gated,
    "geglu": gated,
    "packed_swiglu": packed,
    "packed_geglu": packed,
    "rope": hf_rope,
    "cached_rope": cached_rope,
    "softmax": lambda x, dim: F.log_softmax(x, dim).exp(),
    "cross_entropy": cross_entropy,
    "lltm_gates": lltm_gates,
    "linear_relu": lambda x, weight, bias: F.relu(biased(x @ weight.T, bias)),
    "linear_gelu": lambda x, weight, bias, approximate: F.gelu(biased(x @ weight.T, bias), approximate=approximate),
}


@pytest.mark.parametrize("name", TORCH)
def test_reference_is_torchs_function_in_float64(name):
    family = FAMILIES[name]
    for sample in family.samples(torch.float64, CPU):
        arguments = completed(family, sample)
        torch.testing.assert_close(
            family.reference(**arguments), TORCH[name](**arguments), rtol=1e-11, atol=1e-11, equal_nan=True
        )


def test_fixed_families_have_their_constants():
    assert vars(translators.gemma_rms_norm) == vars(translators.rms_norm.fix(offset=1.0))
    assert vars(translators.gelu_tanh) == vars(translators.gelu.fix(approximate="tanh"))


def llama_norm(x, weight):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


# `check` allows for a skipped rounding, so it cannot tell whether these options do anything.
ROUNDINGS = {
    "rms_norm": (lambda x, y: {"x": x, "weight": y[0]}, "round_before_weight", lambda x, y: llama_norm(x, y[0])),
    "add_rms_norm": (
        lambda x, y: {"x": x, "residual": y, "weight": y[0]},
        "round_before_weight",
        lambda x, y: llama_norm(x + y, y[0]),
    ),
    "swiglu": (lambda x, y: {"gate": x, "up": y}, "round_activation", lambda x, y: F.silu(x) * y),
    "packed_geglu": (lambda x, y: {"x": torch.cat((x, y), -1)}, "round_activation", lambda x, y: F.gelu(x) * y),
}


@pytest.mark.nvfuser
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_option_rounds_where_eager_does(name):
    arguments_of, option, eager = ROUNDINGS[name]
    family = FAMILIES[name]
    x, y = randn(2, 16, 64, dtype=torch.bfloat16)
    for rounds in (True, False):
        op, args = op_of(family, {**arguments_of(x, y), option: rounds})
        thunder_ext.register(op, family)
        jitted = jit(calling(op))
        for run in (op, jitted):
            differing = (as_tuple(run(*args))[0] != eager(x, y)).float().mean()
            assert differing < 0.01 if rounds else differing > 0.1
        testing.assert_fused(jitted, op)


@pytest.mark.parametrize("name", FAMILIES)
def test_samples_repeat_and_leave_the_random_state_alone(name):
    state = torch.get_rng_state()
    first, second = (
        [value for sample in FAMILIES[name].samples(torch.float32, CPU) for value in sample.values() if is_float(value)]
        for _ in range(2)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(state, torch.get_rng_state())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


# Each is a change to the family's first sample.
DECLINED = [
    ("rms_norm", {"x": meta(2, 33, dtype=torch.int64)}, "`x` is torch.int64"),
    ("rms_norm", {"x": meta(2, 33, dtype=torch.float8_e4m3fn)}, "`x` is torch.float8_e4m3fn"),
    ("rms_norm", {"x": meta()}, "no elements along a last dimension"),
    ("rms_norm", {"weight": meta(3, 33)}, "`weight` has shape [3, 33], not [33]"),
    ("rms_norm", {"eps": None}, "`eps` is None"),
    ("add_rms_norm", {"residual": meta(33)}, "`residual` has shape [33]"),
    ("add_rms_norm", {"residual": meta(2, 3, 33, dtype=torch.float32)}, "`residual` is torch.float32"),
    ("layer_norm", {"bias": meta(1)}, "`bias` has shape [1]"),
    ("adaptive_layer_norm", {"scale": meta(2, 33)}, "`scale` has shape [2, 33], which does not broadcast"),
    ("adaptive_layer_norm", {"shift": meta(1, 2, 3, 33)}, "`shift` has shape [1, 2, 3, 33]"),
    ("gelu", {"approximate": "silu"}, "`approximate` is 'silu'"),
    ("bias_gelu", {"bias": meta(3)}, "`bias` has shape [3]"),
    ("swiglu", {"up": meta(5, 1)}, "`up` has shape [5, 1]"),
    ("swiglu", {"up_bias": meta(5)}, "`up_bias` has shape [5]"),
    ("geglu", {"approximate": "quick"}, "`approximate` is 'quick'"),
    ("packed_swiglu", {"x": meta(5, 33)}, "odd width 33"),
    ("packed_swiglu", {"bias": meta(33)}, "`bias` has shape [33], not [66]"),
    ("packed_geglu", {"approximate": "silu"}, "`approximate` is 'silu'"),
    ("rope", {"x": meta(5, 3, 15)}, "the rotary width is 15"),
    ("rope", {"rotary_dim": 28}, "the rotary width is 28"),
    ("rope", {"rotary_dim": 0}, "the rotary width is 0"),
    ("rope", {"cos": meta(5, 1, 4), "sin": meta(5, 1, 4)}, "`cos` is 4 wide"),
    ("rope", {"cos": meta(5, 14), "sin": meta(5, 14)}, "does not broadcast"),
    ("rope", {"sin": meta(5, 1, 7)}, "`sin` has shape [5, 1, 7]"),
    ("rope", {"cos": meta()}, "`cos` has shape []"),
    ("cached_rope", {"x": meta(5, 42)}, "not (tokens..., heads, head_size)"),
    ("cached_rope", {"positions": meta(5)}, "`positions` is torch.bfloat16"),
    ("cached_rope", {"positions": meta(3, 5, dtype=torch.int64)}, "`positions` has shape [3, 5]"),
    ("cached_rope", {"cos_sin_cache": meta(9, 2, 7)}, "not (max_positions, rotary_dim)"),
    ("cached_rope", {"cos_sin_cache": meta(9, 16)}, "the cache's width is 16"),
    ("softmax", {"dim": 2}, "`dim` is 2"),
    ("softmax", {"dim": None}, "`dim` is None"),
    ("softmax", {"x": meta(3, 0)}, "no elements along dimension -1"),
    ("cross_entropy", {"target": meta(5, 33)}, "`target` is torch.bfloat16"),
    ("cross_entropy", {"logits": meta(5, 9, 4), "target": meta(5, 4, dtype=torch.int64)}, "`target` has shape [5, 4]"),
    ("cross_entropy", {"logits": meta(5, 4, 4), "target": meta(5, 4, dtype=torch.int64)}, "classes could be"),
    ("cross_entropy", {"reduction": "batchmean"}, "`reduction` is 'batchmean'"),
    ("cross_entropy", {"softcap": 0.0}, "`softcap` is 0.0"),
    ("cross_entropy", {"softcap": math.inf}, "`softcap` is inf"),
    ("lltm_gates", {"gates": meta(7, 44)}, "`gates` has shape [7, 44], not [7, 33]"),
    ("linear_relu", {"x": meta(5, 12), "weight": meta(24, 12)}, "multiples of 8"),
    ("linear_relu", {"weight": meta(20, 16), "bias": None}, "multiples of 8"),
    ("linear_relu", {"weight": meta(16, 24)}, "not (M..., K) and (N, K)"),
    ("linear_relu", {"bias": meta(24, dtype=torch.float32)}, "are not both torch.bfloat16"),
    ("linear_relu", {"bias": meta(5, 24)}, "`bias` has shape [5, 24]"),
    ("linear_relu", {"x": meta(0, 16)}, "the product is empty"),
    ("linear_relu", {"x": meta(512, 16)}, "cuBLAS is faster"),
    ("linear_relu", {"x": meta(8192, 4096), "weight": meta(4096, 4096), "bias": None}, "cuBLAS is faster"),
    ("linear_gelu", {"x": meta(2**21, 16)}, "are faster"),
    ("linear_gelu", {"approximate": "quick"}, "`approximate` is 'quick'"),
]


@pytest.mark.parametrize(("name", "changes", "reason"), DECLINED, ids=[case[0] for case in DECLINED])
def test_checker_declines_with_the_reason(name, changes, reason):
    family = FAMILIES[name]
    arguments = completed(family, next(iter(family.samples(torch.bfloat16, CPU))))
    assert family.checker(**arguments) is True
    answer = family.checker(**{**arguments, **changes})
    assert isinstance(answer, Decline)
    assert reason in answer.reason


SWEPT = {
    "swiglu": lambda x, one: [{"gate": x, "up": one}],
    "softmax": lambda x, one: [{"x": torch.cat((x, one * 0), -1)}],
    "lltm_gates": lambda x, one: [
        {"gates": torch.cat(gates, -1), "cell": one * 0} for gates in ((x, one, one), (one, x, one), (one, one, x))
    ],
}


@pytest.mark.nvfuser
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", SWEPT)
def test_a_cheaper_formula_is_within_a_rounding_for_every_16_bit_number(name, dtype):
    family, info = FAMILIES[name], torch.finfo(dtype)
    x = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype).unsqueeze(-1)
    for sample in SWEPT[name](x, torch.ones_like(x)):
        op, args = op_of(family, sample)
        thunder_ext.register(op, family)
        got = (jitted := jit(calling(op)))(*args)
        testing.assert_fused(jitted, op)
        torch.testing.assert_close(got, op(*args), rtol=info.eps, atol=info.smallest_normal * info.eps, equal_nan=True)
        for ours, exact in zip(as_tuple(got), as_tuple(op(*args))):
            # Below the normal numbers, half of a tiny gate is a tie, which the GPU's `rsqrt` may break either way.
            assert ((ours != exact) & (exact.abs() > info.smallest_normal)).float().mean() < 0.001


def test_a_saturated_cap_passes_no_gradient():
    """Divided by the cap again, a capped logit is not always exactly 1."""
    logits, target = torch.tensor([[1e4, 0.5, -1e4]]), torch.tensor([1])
    for softcap in range(30, 60):
        found = translators.cross_entropy.backward([torch.ones(())], None, logits, target, -100, "sum", float(softcap))
        assert found["logits"][0, ::2].tolist() == [0, 0]
