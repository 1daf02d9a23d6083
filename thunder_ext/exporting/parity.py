"""Running a model without changing it, and judging whether two runs agree."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from ..comparing import judging
from ..ops.invocation import show
from ..upstream import aoti, fakes
from ..upstream.proxies import describe

# Inductor adds in another order than eager, and has its own exp and tanh.
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}

Tree = TypeVar("Tree")


def copies(tree: Tree) -> Tree:
    """`tree` with each tensor in memory of its own, and with its strides."""
    return aoti.tree_map_only(torch.Tensor, lambda tensor: copy.deepcopy(tensor.detach()), tree)


class Sandbox:
    """Runs a model on copies of its arguments, then puts back its tensors and the random state."""

    def __init__(self, program: torch.export.ExportedProgram, args: tuple[object, ...]) -> None:
        # These are the model's own tensors, the ones that it reads from closures and globals too.
        held = [t.detach() for t in (*program.state_dict.values(), *program.constants.values()) if torch.is_tensor(t)]
        self._saved = [(tensor, tensor.to("cpu", copy=True)) for tensor in held if fakes.has_plain_storage(tensor)]
        self._args = args
        given = filter(torch.is_tensor, aoti.named_leaves("", args).values())
        self._gpus = list({tensor.device for tensor in (*held, *given) if tensor.is_cuda})

    def observe(self, fn: Callable[..., object]) -> dict[str, object]:
        """The results and arguments after each of two calls. The second shows what the first left in buffers."""
        seen: dict[str, object] = {}
        with self.restoring():
            for call in ("", "on the second call, "):
                args = copies(self._args)
                result = aoti.tree_map_only(torch.Tensor, torch.clone, fn(*args))
                seen |= aoti.named_leaves(f"{call}result", result) | aoti.named_leaves(f"{call}args", args)
        return seen

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            with torch.random.fork_rng(self._gpus):
                yield
        finally:
            # A kernel that writes through a pointer leaves no mark but the values.
            for tensor, saved in self._saved:
                if not torch.equal(_bytes(tensor.cpu()), _bytes(saved)):
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.copy_(saved)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def default_tolerance(values: object, *, convolves: bool = False) -> float:
    """That of the coarsest dtype among the tensors that a computation passes through."""
    found = [leaf for leaf in aoti.named_leaves("", values).values() if torch.is_tensor(leaf)]
    dtypes = {tensor.dtype.to_real() for tensor in found}
    backends: Any = torch.backends
    uses_tf32 = backends.cuda.matmul.fp32_precision == "tf32"
    uses_tf32 |= convolves and backends.cudnn.conv.fp32_precision == "tf32"
    if uses_tf32 and any(tensor.is_cuda and tensor.dtype is torch.float32 for tensor in found):
        dtypes.add(torch.float16)  # TF32 has as many digits.
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def difference(
    got: Mapping[str, Any], expected: Mapping[str, object], given: float | None, default: float
) -> str | None:
    """Say where `got` first strays, or return None. Integers have to be equal unless a tolerance is `given`."""
    if got.keys() != expected.keys():
        return f"it gives {list(got)}, where {list(expected)} is expected"
    for name, theirs in expected.items():
        ours = got[name]
        if isinstance(theirs, (int, float)) and ours is not None:
            # A package returns a number as a tensor.
            dtype = torch.float64 if isinstance(theirs, float) else torch.int64
            ours, theirs = (torch.as_tensor(x, dtype=dtype, device="cpu") for x in (ours, theirs))
        if describe(ours) != describe(theirs):
            return f"{name} is {show(describe(ours))}, where {show(describe(theirs))} is expected"
        if torch.is_tensor(theirs):
            tolerance, for_all = (default, False) if given is None else (given, True)
            if (problem := judging.difference({name: ours}, {name: theirs}, tolerance, for_all=for_all)) is not None:
                return f"{problem}, with a tolerance of {tolerance:g}"
    return None
