"""`check`: one call that proves a translator against its op."""

from __future__ import annotations

import torch

from .. import treatments
from ..ops.operator import OpLike, resolve
from ..upstream.proxies import map_leaves
from .kernels import why_no_gpu
from .trial import Trial
from .variants import FLOATS, variants


def check(op: OpLike, /, *args: object, **kwargs: object) -> None:
    """Fail unless `op` fuses, and gives the original's values, dtypes, shapes, mutations and gradients.

    The op has to be registered, or to have a known binding. Without arguments, its translation's samples are used.
    Strided, empty, small-valued and other-dtype variants are tried too, where the checker and the op accept them.
    With a GPU this runs real nvFuser, and otherwise simulates. The arguments and the random state are left as they are.
    If the op's own backward raises, there is a warning, and gradients are not compared.
    """
    __tracebackhide__ = True
    target = resolve(op).target
    treatment = treatments.registered(target) or treatments.default_treatment(target)
    schema, samples = treatment.op.schema, treatment.lowering.translation.samples
    device = torch.device("cpu" if why_no_gpu() else "cuda")
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.inference_mode(False):
        if args or kwargs or not schema.parameters:
            cases = [schema.bind(args, kwargs)]
        elif samples is None:
            raise TypeError(f"{treatment.op.full_name} has no samples. Pass some arguments: check(op, *args).")
        else:
            found = next(filter(None, (list(samples(dtype, device)) for dtype in FLOATS[:3])), [])
            cases = [schema.bind(*schema.split(sample)) for sample in found]
        if not cases:
            raise AssertionError(f"None of the samples fits {treatment.op.full_name}. Pass check some arguments.")
        called = treatment.op.as_called(args, kwargs) if args else treatment.op
        for values in cases:
            values = map_leaves(lambda leaf: _moved(leaf, device), values)
            Trial(treatment, called, device, "given", values).run()
            for name, variant in variants(values):
                Trial(treatment, called, device, name, variant).run()


def _moved(leaf: object, device: torch.device) -> object:
    if isinstance(leaf, torch.Tensor):
        return leaf.detach().to(device)
    return device if isinstance(leaf, torch.device) and leaf.type != device.type else leaf
