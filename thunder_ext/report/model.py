"""What a report holds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class CallReport:
    """One call of a custom op in the forward."""

    # "ns::name"
    op: str
    overload: str
    fused: bool
    # Why it is not fused; None if it is.
    reason: str | None
    region: str | None
    # "file:line"
    source: str | None
    # "original", "fused", "recomputed" or "none"; None if no gradient is needed.
    backward: str | None
    # Why `backward="fused"` was not honoured.
    backward_reason: str | None
    # What to do about `reason`.
    remedy: str | None = None
    module: str | None = None
    # The op that is this call, or the autograd.Function that holds it.
    op_id: int | None = None
    # Why it fused without having been compared with its original.
    unconfirmed: str | None = None
    # What its Triton kernels were found to compute, as the source of a function in plain PyTorch.
    derived: str | None = None

    @property
    def full_name(self) -> str:
        return self.op if self.overload == "default" else f"{self.op}.{self.overload}"


@dataclass(frozen=True)
class OpReport:
    """One op of the user's program, built-in or custom. A place is the name of a region or of an executor.

    An `autograd.Function` counts as one op, and code between two of Dynamo's graphs is not listed. An op that was
    `removed` as "simplified" needs no work of its own.
    """

    # Its index in `Report.ops`.
    id: int
    name: str
    # "file:line", and the text of that line.
    source: str | None
    code: str | None
    module: str | None
    # The names of the inputs that it reads, and the ids of the ops whose results it reads.
    inputs: tuple[str, ...]
    reads: tuple[int, ...]
    # The type of each tensor that it returns.
    results: tuple[str, ...]
    is_output: bool
    # The places where it runs. An op that Thunder takes apart, or repeats, has several.
    forward: tuple[str, ...]
    backward: tuple[str, ...]
    # Whether a gradient goes through it. One that passes unchanged, as through an add, needs no place.
    has_gradient: bool
    # Why it runs nowhere: "dead", "duplicate" or "simplified".
    removed: str | None
    # Why it runs as it is, outside any trace.
    reason: str | None = None

    @property
    def label(self) -> str:
        return f"{self.name}#{self.id}"


@dataclass(frozen=True)
class InputReport:
    """An argument, a parameter, a buffer or a captured tensor, under the user's name for it.

    It is `used` if a live op reads it or it is returned.
    """

    name: str
    # "argument", "parameter", "buffer", "captured", or "constant" for a plain argument.
    kind: str
    # As "float16[8, 64]", or a constant's value.
    type: str
    # Whether the compiled function needs it. None for a constant, which a trace holds by value.
    used: bool | None
    # The ids of the ops that read it, dead ones too.
    readers: tuple[int, ...]
    # The places that take it.
    forward: tuple[str, ...]
    backward: tuple[str, ...]


@dataclass(frozen=True)
class ValueReport:
    """A tensor or number that enters or leaves a region."""

    # An input's name, the label of the op that computes it, or "grad of ...".
    name: str
    type: str
    bytes: int


@dataclass(frozen=True)
class AddedReport:
    """A line outside the regions that no op of the user's asked for, such as a sum of gradients."""

    name: str
    # "forward" or "backward".
    direction: str
    place: str


@dataclass(frozen=True)
class RegionReport:
    """One `nvFusion` of a trace, and the names of its lines.

    `ended_by` names the next line, and says why it did not join. Besides what tuning chose, `choice` may say why a
    faster schedule was given up, or be "a kernel for any size".
    """

    name: str
    ops: tuple[str, ...]
    # The user's ops that it holds, in whole or in part.
    op_ids: tuple[int, ...] = ()
    inputs: tuple[ValueReport, ...] = ()
    outputs: tuple[ValueReport, ...] = ()
    # An estimate: the memory traffic of one kernel per op, less that of one kernel for all.
    bytes_saved: int = 0
    ended_by: str = ""
    # The CUDA source of each kernel of the last call; None unless that ran on a GPU.
    kernels: tuple[str, ...] | None = field(default=None, repr=False)
    # What tuning chose for the last call.
    choice: str | None = None
    # Why the last call ran unfused.
    failure: str | None = None
    # Why it runs without having been compared with its unfused ops.
    unconfirmed: str | None = None
    # Building a definition calls translators, so it waits until it is asked for.
    _define: Callable[[], str] | None = field(default=None, repr=False, compare=False)

    @functools.cached_property
    def definition(self) -> str | None:
        """Its `FusionDefinition`, as Python source."""
        return None if self._define is None else self._define()

    @property
    def kernel_count(self) -> int | None:
        return None if self.kernels is None else len(self.kernels)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "definition": self.definition, "_define": None}


@dataclass(frozen=True, repr=False)
class Account:
    """A report's data, without the ways to show it."""

    calls: list[CallReport]
    regions: list[RegionReport]
    backward_regions: list[RegionReport]
    # "planned" for CUDA, "simulated", or "ran".
    mode: str
    name: str = ""
    ops: list[OpReport] = field(default_factory=list)
    inputs: list[InputReport] = field(default_factory=list)
    added: list[AddedReport] = field(default_factory=list)
    # What the report could not see.
    notes: list[str] = field(default_factory=list)
    # Why the function was compiled again, for each time so far.
    recompilations: list[str] = field(default_factory=list)
