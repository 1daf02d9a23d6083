"""`thunder_ext.derive`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ..errors import DerivationError
from ..ops.layout import Layout
from ..upstream import fakes, library, triton
from .derivation import Derivation, Given, derivation_of
from .program import leaves_of, mapped
from .refusal import Refused
from .scanning import Scan, scan, watching

_REMEMBERED = 64
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


class Derived:
    """A launcher in plain PyTorch. It is derived anew for each set of sizes, strides and plain arguments."""

    def __init__(self, launcher: Callable[..., object]) -> None:
        functools.update_wrapper(self, launcher, updated=())
        self._launcher, self._name = launcher, getattr(launcher, "__name__", type(launcher).__name__)
        self._known: dict[object, Derivation] = {}
        self._scan: Scan | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """What the launcher returns, on any device. It overwrites the arguments that the launcher does."""
        derivation, tensors = self._derive(args, kwargs)
        updates, result = derivation.program.run(tensors, tensors[0].device)
        seen = {fakes.storage_id(tensor) for tensor in tensors}
        numbers = iter(derivation.same_as)

        def finished(leaf: object) -> object:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return _in_own_memory(leaf, seen) if (number := next(numbers)) is None else tensors[number]

        result, updates = mapped(finished, result), [_in_own_memory(update, seen) for update in updates]
        for number, update in zip(derivation.written, updates):
            tensors[number].detach().copy_(update)
        return result

    def source(self, /, *args: object, **kwargs: object) -> str:
        """The text of a Python function that does for such arguments what the launcher does."""
        derivation, tensors = self._derive(args, kwargs)
        signature = inspect.signature(self._launcher)
        spellings: dict[int, str] = {}
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            spell(name, value, lambda leaf, spelling: spellings.setdefault(id(leaf), spelling))
        bare = [
            each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else None)
            for each in signature.parameters.values()
        ]
        parameters = str(inspect.Signature(bare))[1:-1]
        name = self._name if self._name.isidentifier() else "derived"
        return derivation.source(name, [parameters], [spellings[id(tensor)] for tensor in tensors])

    def _derive(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[Derivation, list[torch.Tensor]]:
        tensors = [*{id(x): x for x in leaves_of((args, kwargs)) if isinstance(x, torch.Tensor)}.values()]
        try:
            if not tensors or not all(map(fakes.has_plain_storage, tensors)):
                raise Refused("takes no tensor, or one that is not a plain one")
            givens = {
                id(x): Given((*map(int, x.shape),), (*map(int, x.stride()),), x.dtype, x.requires_grad) for x in tensors
            }
            arguments = mapped(
                lambda x: int(x) if isinstance(x, torch.SymInt) else givens.get(id(x), x), (args, kwargs)
            )
            derivation = self._derivation(arguments, [*givens.values()], tensors[0].device)
            for number in derivation.written:
                if any(_overlap(tensors[number], other) for other in tensors if other is not tensors[number]):
                    raise Refused("writes an argument that shares memory with another")
        except Refused as refused:
            message = f"{self._name} cannot be derived: its {refused}. Write its reference by hand, in plain PyTorch."
            raise DerivationError(message) from refused.__cause__
        return derivation, tensors

    def _derivation(self, arguments: object, givens: list[Given], device: torch.device) -> Derivation:
        if self._scan is None or not self._scan.snapshot.holds():
            self._scan, self._known = scan(self._launcher), {}
        found = self._scan
        if found.objection is not None:
            raise Refused(found.objection)
        places = [givens.index(x) for x in leaves_of(arguments) if isinstance(x, Given)]
        key = repr((arguments, places, torch.get_default_dtype()))
        if (derivation := self._known.get(key)) is None:
            run = watching(found)(lambda given, _: self._launcher(*given[0], **given[1]))
            derivation = derivation_of(run, arguments, device)
            # Any other object may have changed by the next call.
            if all(isinstance(leaf, (Given, *_PLAIN)) for leaf in leaves_of(arguments)):
                self._known = {**dict([*self._known.items()][-_REMEMBERED:]), key: derivation}
        return derivation


def spell(spelling: str, value: object, note: Callable[[object, str], object]) -> None:
    """Note each leaf of the value with the expression that gives it."""
    if isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            spell(f"{spelling}[{key!r}]", item, note)
    else:
        note(value, spelling)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    return fakes.storage_id(a) == fakes.storage_id(b) and Layout.of(a).may_overlap(Layout.of(b))


def _in_own_memory(tensor: torch.Tensor, seen: set[int]) -> torch.Tensor:
    """For a kernel that only copies or fills, the program gives a view."""
    is_shared = fakes.storage_id(tensor) in seen
    seen.add(fakes.storage_id(tensor))
    return tensor.clone(memory_format=torch.contiguous_format) if is_shared else tensor.contiguous()


def derive(launcher: Callable[..., object]) -> Derived:
    """What a function that launches Triton kernels computes, as a function in plain PyTorch that needs no GPU.

    Args:
        launcher: A Python function, or a custom op, which stands for its CUDA kernel.

    Calling the result, or its `source`, raises `DerivationError` if the kernels cannot be proven for those arguments.
    """
    if isinstance(launcher, (library.CustomOpDef, library.OpOverload)):
        overload = library.overload_of(launcher) if isinstance(launcher, library.CustomOpDef) else launcher
        if (kernel := library.cuda_kernel_of(overload)) is None:
            raise DerivationError(
                f"{library.name_of(overload)} cannot be derived: it has no CUDA kernel from `custom_op` or "
                "`triton_op`. Pass the Python function that launches its kernels."
            )
        return Derived(kernel)
    if triton.is_kernel(launcher) or isinstance(launcher, type) or not callable(launcher):
        raise DerivationError(
            f"{launcher!r} cannot be derived: it is no launcher. Pass the Python function that allocates the results "
            "and calls `kernel[grid](...)`."
        )
    return Derived(launcher)
