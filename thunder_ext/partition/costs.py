"""What it costs to keep a value, or to hand it from one region to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..upstream import proxies, sizes
from ..upstream.proxies import Proxy


def byte_count(values: Sequence[Proxy]) -> int:
    """What the tensors among them take in memory."""
    specs = map(proxies.TensorSpec.of, proxies.tensors([*values]))
    return sum(math.prod(map(sizes.estimate, spec.shape)) * spec.dtype.itemsize for spec in specs)
