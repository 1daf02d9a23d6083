"""Each built-in that is traced gives eager's values and gradients, on torch's own samples and at extreme values.

THUNDER_EXT_SAMPLES sets how many of each op's samples run, beside its first empty one and its first with no dimensions.
"""

import itertools
import os
import warnings

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from tests.support import DEVICE, assert_like_eager, compiled, randn, regions, tensors_in
from thunder_ext.frontends.dynamo import traceable

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.nvfuser
# Their results are random, or not defined.
UNREPEATABLE = ("dropout", "empty", "empty_like", "new_empty")
NAMES = (traceable._FUSIBLE | traceable.VIEWS | traceable.PRODUCTS).difference(UNREPEATABLE)
INFOS = [
    info
    for info in op_db
    if info.name.removeprefix("nn.functional.") in NAMES and "complex" not in info.variant_test_name
]
SAMPLES = int(os.environ.get("THUNDER_EXT_SAMPLES", "3"))
EXTREMES = [0.0, -0.0, 1.0, -1.0, 3.0, -3.0, 6.0, 0.5, 89.0, -89.0, 1e4, -1e4, 1e-30, torch.inf, -torch.inf, torch.nan]


@pytest.fixture(autouse=True)
def _torchs_own_kernels():
    """oneDNN's GELU of infinity is NaN, and torch's is infinite."""
    with torch.backends.mkldnn.flags(enabled=False):
        yield


def check(info, given):
    leaves, spec = tree_flatten(given)
    places = [position for position, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    op = info.get_op()

    def fn(*tensors):
        filled = dict(zip(places, tensors))
        first, args, kwargs = tree_unflatten([filled.get(n, leaf) for n, leaf in enumerate(leaves)], spec)
        return op(first, *args, **kwargs)

    torch.compiler.reset()
    assert_like_eager(compiled(fn), fn, *(leaves[place] for place in places))


def size_of(sample):
    return min([*map(torch.numel, tensors_in(sample)), 200])


def poisoned(tensor):
    if not tensor.is_floating_point() or tensor.numel() < 4:
        return tensor
    values = tensor.detach().flatten().clone()
    values[[0, len(values) // 2, -1]] = torch.tensor([torch.nan, torch.inf, -torch.inf]).to(values)
    return values.view(tensor.shape).requires_grad_(tensor.requires_grad)


@pytest.mark.slow
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.formatted_name)
def test_torchs_samples(info):
    supported = info.supported_dtypes(DEVICE.type)
    dtype = next(dtype for dtype in (torch.float32, torch.int64, torch.bool) if dtype in supported)
    samples = [
        *itertools.islice(info.sample_inputs(DEVICE, dtype, info.supports_autograd and dtype.is_floating_point), 99)
    ]
    given = [(sample.input, sample.args, sample.kwargs) for sample in samples]
    chosen = {*range(0, len(given), -(-len(given) // SAMPLES))}
    for is_odd in (lambda x: not x.numel(), lambda x: not x.ndim):
        chosen.update([n for n, sample in enumerate(given) if any(map(is_odd, tensors_in(sample)))][:1])
    for number in sorted(chosen):
        check(info, given[number])
    if dtype.is_floating_point:
        check(info, tree_map_only(torch.Tensor, poisoned, max(given, key=size_of)))
    if type(info).__name__ in ("UnaryUfuncInfo", "BinaryUfuncInfo") and dtype.is_floating_point:
        count = 1 + (type(info).__name__ == "BinaryUfuncInfo")
        values = torch.tensor(EXTREMES, device=DEVICE)
        first, *rest = (
            x.clone().requires_grad_(info.supports_autograd) for x in torch.meshgrid(*[values] * count, indexing="ij")
        )
        check(info, (first, rest or samples[0].args, samples[0].kwargs))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sigmoid() * 2,
        lambda x: functional.silu(x) * 2,
        lambda x: functional.elu(x) * 2,
        lambda x: x.relu() * 2,
        lambda x: x.clamp(0, 100) + x.clamp_min(0) + x.amax() + x.abs(),
        lambda x: x.clamp(min=x.detach()) * 2,
        lambda x: (x[:, None] * x).masked_fill(x > 200, -torch.inf).softmax(-1).square(),
        lambda x: functional.softplus(x) + functional.gelu(x) + functional.gelu(x, approximate="tanh") + x.tanh(),
        lambda x: functional.glu(torch.stack([x.cos(), x], -1)) * 2,
        lambda x: x**0 + x**1 + x**2,
        lambda x: (1 / (x * 0.0), 1 / (x * -0.0)),
        lambda x: x - x.bfloat16().float(),
        lambda x: (x.detach() * 2).to(torch.float8_e4m3fn).float() * 1,
        lambda x: (x.detach() * 999).to(torch.float8_e5m2).float() * 1,
        lambda x: x.clamp(-9, 9).to(torch.float8_e4m3fn).float() * 1,
    ],
)
@pytest.mark.mostly_slow
def test_an_edge(fn):
    x = torch.tensor([0.0, 1.07, -100.0, 100.0, 300.3], device=DEVICE, requires_grad=True)
    assert_like_eager(compiled(fn), fn, x)


@pytest.mark.parametrize("row", [[-1e30] * 3, [1e8, 1e8, 0.0], [torch.inf, 1.0, 2.0]], ids=str)
def test_log_softmax_far_from_zero(row):
    fn = lambda x: functional.log_softmax(x * 1, dim=-1) * 2
    assert_like_eager(compiled(fn), fn, torch.tensor([row], device=DEVICE, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_magnitude_of_zero_is_positive(dtype):
    fn = lambda x: x.abs().reciprocal()
    assert_like_eager(compiled(fn), fn, torch.tensor([0.0, -0.0, -2.0], dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("fn", [lambda x: x**0.5, lambda x: x.pow(-0.5), lambda x: x.clamp(min=torch.nan)])
def test_special_values_after_an_ordinary_first_call(fn):
    runner = compiled(whole := lambda x: fn(x * 2) + 1)
    runner(randn(4).abs())
    assert_like_eager(runner, whole, torch.tensor([-torch.inf, torch.inf, 0.0, 2.0], device=DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("eps", [None, 1e-5])
def test_torchs_rms_norm_fuses_with_its_neighbours(dtype, eps):
    fn = lambda x, weight: functional.rms_norm(x * 2**-10, (16,), weight, eps) + 1
    assert_like_eager(
        runner := compiled(fn), fn, randn(3, 16, dtype=dtype, grad=True), randn(16, dtype=dtype, grad=True)
    )
    assert len(regions(runner)) == 1
    assert "rsqrt" in regions(runner)[0]
