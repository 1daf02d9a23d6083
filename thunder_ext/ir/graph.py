"""A record of the calls that built a `FusionDefinition`, with the dtypes and sizes that nvFuser gave their results.

nvFuser's Python API cannot walk its own IR, and its printed form rounds constants to six digits.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..upstream import nvfuser
from ..upstream.nvfuser_types import FusionDefinition, NvValue
from ..upstream.proxies import leaves, map_leaves, with_torch_sizes

REDUCTIONS = frozenset({"sum", "prod", "max", "min", "var", "var_mean", "welford"})
MATRIX_PRODUCTS = frozenset({"linear", "matmul", "grouped_mm", "scaled_mm", "sdpfa_fwd"})
LOOKUPS = frozenset({"index_select", "gather", "take_along_axis", "embedding_fwd", "scatter"})
RANDOM = frozenset({"uniform", "normal", "rand_like", "randn_like"})
# These keep the elements in their order.
RESHAPES = frozenset({"set", "stride_order", "reshape", "squeeze", "broadcast", "broadcast_in_dim", "expand"})
VIEWS = RESHAPES | {"permute", "slice", "select"}
ELEMENTWISE = frozenset(
    """abs acos acosh add addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor cast ceil clamp cos cosh div eq erf erfc erfcinv erfinv exp exp2 expm1 floor fmod
    frac gcd ge gt isfinite isinf isnan isneginf isposinf isreal le lerp lgamma log log10 log1p log2 logical_and
    logical_not logical_or lt maximum minimum mod mul ne neg nextafter pow reciprocal relu remainder round rsqrt sigmoid
    sign signbit silu sin sinh sqrt sub tan tanh threshold truediv trunc where""".split()  # noqa: SIM905
)

# With 10,000 chains nvFuser can take minutes to compile a kernel, and each further step can double their number.
MOST_CHAINS = 200_000

# What a region is called with.
TensorOrNumber = torch.Tensor | bool | int | float | complex


@dataclass(eq=False)
class Value:
    """A tensor, or a scalar if it has no dtype. An input has no node."""

    dtype: torch.dtype | None = None
    shape: tuple[Any, ...] = ()
    node: Node | None = None
    # The dimensions along which nvFuser knows it to be constant.
    broadcast: tuple[int, ...] = ()

    @property
    def numel(self) -> float:
        return math.prod(math.inf if size is None else size for size in self.shape)

    @property
    def real_dims(self) -> list[int]:
        """Those along which it may differ."""
        return [dim for dim, size in enumerate(self.shape) if size != 1 and dim not in self.broadcast]


@dataclass(eq=False)
class Node:
    """A call of `fd.ops.<op>`, or of `fd.define_scalar` with a constant."""

    op: str
    args: tuple[object, ...]
    kwargs: dict[str, object]
    results: Value | Sequence[Value] | None = None

    @functools.cached_property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves((self.args, [*self.kwargs.values()])) if isinstance(leaf, Value)]

    @property
    def result(self) -> Value:
        """The first, if there are several."""
        return next(leaves(self.results))

    @property
    def reduced_dims(self) -> set[int]:
        """Of a reduction's operand."""
        rank, given = len(self.operands[0].shape), (*self.args[1:], *self.kwargs.values())
        dims = next((x for x in given if type(x) is int or (isinstance(x, (list, tuple)) and x)), range(rank))
        return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims)}

    def add_to(self, fd: FusionDefinition, operands: Iterable[NvValue]) -> NvValue:
        """Make the same call in another definition, on its values."""
        remaining = iter(operands)
        args, values = map_leaves(
            lambda leaf: next(remaining) if isinstance(leaf, Value) else leaf, (self.args, [*self.kwargs.values()])
        )
        fn = fd.define_scalar if self.op == "define_scalar" else getattr(fd.ops, self.op)
        return fn(*args, **dict(zip(self.kwargs, values)))


@dataclass
class Graph:
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # Values written into inputs.
    writes: list[tuple[Value, Value]] = field(default_factory=list)

    @property
    def results(self) -> list[Value]:
        """What it returns or writes."""
        return [*self.outputs, *(value for value, _ in self.writes)]

    def needed(self) -> list[Node]:
        """The nodes that the outputs depend on, in order."""
        wanted = {value.node for value in self.results}
        for node in reversed(self.nodes):
            if node in wanted:
                wanted.update(value.node for value in node.operands)
        return [node for node in self.nodes if node in wanted]

    def values(self) -> list[Value]:
        return [*self.inputs, *(value for node in self.needed() for value in (*node.operands, *leaves(node.results)))]

    def uses(self, ops: Iterable[str]) -> bool:
        return not {node.op for node in self.needed()}.isdisjoint(ops)

    def spelling(self) -> str | None:
        """Equal for equal steps. None if the record is not whole, as when a translator bypassed `fd.ops`."""
        numbers = {value: number for number, value in enumerate(self.inputs)}

        def spell(tree: object) -> str:
            return repr(map_leaves(lambda leaf: f"%{numbers[leaf]}" if isinstance(leaf, Value) else leaf, tree))

        lines = []
        try:
            for node in self.needed():
                lines.append(spell((node.op, node.args, [*node.kwargs.items()])))
                numbers.update((value, number) for number, value in enumerate(leaves(node.results), len(numbers)))
            return "\n".join([*lines, spell((self.outputs, self.writes))])
        except KeyError:
            return None

    @property
    def makes_indices(self) -> bool:
        """Whether a float becomes an integer that could be an index."""
        casts = (
            node for node in self.needed() if node.op == "cast" and node.result.dtype in (torch.int32, torch.int64)
        )
        return any(x.dtype is not None and x.dtype.is_floating_point for node in casts for x in node.operands)

    @property
    def chains(self) -> int:
        """The ways that lead from a reduction to a result. nvFuser's scheduler lists them all, time and again."""
        leading_to: dict[Node | None, int] = {}
        for node in self.needed():
            earlier = (leading_to.get(operand.node, 0) for operand in {*node.operands})
            leading_to[node] = sum(earlier) + (node.op in REDUCTIONS)
        return sum(leading_to.get(value.node, 0) for value in {*self.results})

    @property
    def sweeps(self) -> int:
        """Its runs of alike reductions, and one more if it joins tensors. nvFuser needs a kernel for about each."""
        reductions = [node for node in self.needed() if node.op in REDUCTIONS]
        runs = itertools.groupby((node.operands[0].shape, node.args[1:2]) for node in reductions)
        return len([*runs]) + self.uses(["cat"])

    def reads(self, value: Value) -> bool:
        return value in self.outputs or any(value in node.operands for node in self.needed())

    def can_overwrite(self, value: Value) -> bool:
        """Whether one kernel may write this input while reading it: no element is read on behalf of another."""
        derived = {value}
        for node in self.needed():
            if derived.intersection(node.operands):
                results = list(leaves(node.results))
                if node.op not in ELEMENTWISE | RESHAPES | REDUCTIONS or any(r.numel > value.numel for r in results):
                    return False
                derived.update(results)
        return True

    def may_read_late(self, value: Value) -> bool:
        """Of an input that is written. nvFuser reads a single element anew for each result, even after the write."""
        others = [*self.outputs, *(source for source, target in self.writes if target is not value)]
        nodes = Graph(self.inputs, self.nodes, others).needed()
        return value.numel == 1 and (value in others or any(value in node.operands for node in nodes))


def view_source(value: Value) -> Value:
    """The tensor whose memory nvFuser may hand out for `value`."""
    while (node := value.node) is not None and node.operands:
        if node.op not in VIEWS and not (node.op == "cast" and node.operands[0].dtype == value.dtype):
            break
        value = node.operands[0]
    return value


class NotWritable(Exception):
    """nvFuser cannot write this value in place, as when it repeats along a dimension."""


def add_write(fd: FusionDefinition, value: NvValue, destination: NvValue) -> None:
    copy = fd.ops.set(value)
    try:
        fd.add_output(copy, alias_input=destination)
    except RuntimeError as error:
        raise NotWritable from error


def in_own_memory(fd: FusionDefinition, value: NvValue) -> NvValue:
    """The same elements, by a step that nvFuser cannot make a view."""
    dtype = value.dtype()
    if nvfuser.torch_dtype(dtype) is torch.bool:
        return fd.ops.logical_and(value, value)
    product = fd.ops.mul(value, 1)
    return product if product.dtype() == dtype else fd.ops.cast(product, dtype)


_BOUNDED = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def largest_magnitude(value: NvValue, fd: FusionDefinition) -> float:
    """A bound on the elements of one of a translator's nvFuser tensors, NaN aside, or infinity if none is known.

    It follows from what the region has done before the op, such as `30 * tanh(x)`, and holds to within a rounding.
    """
    return bound_on(fd.ops.value_of(value)) if isinstance(fd.ops, Recorder) else math.inf


def bound_on(value: object, depth: int = 16) -> float:
    """`largest_magnitude` of a recorded value."""
    if not isinstance(value, Value):
        return abs(value) if isinstance(value, (int, float)) else math.inf
    node = value.node
    if node is None or not node.args or not depth or value.dtype not in _BOUNDED:
        return math.inf
    if node.op in ("tanh", "sigmoid", "erf", "sin", "cos"):
        return 1.0
    if node.op in VIEWS | {"cast", "neg", "define_scalar"}:
        return bound_on(node.args[0], depth - 1)
    bounds = [bound_on(operand, depth - 1) for operand in node.args] if node.op == "mul" and not node.kwargs else []
    return math.prod(bounds) if bounds and all(map(math.isfinite, bounds)) else math.inf


class Recorder:
    """Listens to a real definition from now on. It takes the place of `fd.ops`, and passes every call on."""

    def __init__(self, fd: FusionDefinition) -> None:
        self.graph = Graph()
        self._ops, self._define_scalar = fd.ops, fd.define_scalar
        # Holding nvFuser's objects keeps their ids from being reused.
        self._known: dict[int, tuple[NvValue | None, Value]] = {}
        fd.ops = self
        fd.define_scalar = self._recorded("define_scalar", fd.define_scalar)
        add_output = fd.add_output

        def add_recorded_output(output: NvValue, alias_input: NvValue | None = None) -> None:
            if alias_input is None:
                add_output(output)
                self.graph.outputs.append(self.value_of(output))
            else:
                add_output(output, alias_input=alias_input)
                self.graph.writes.append((self.value_of(output), self.value_of(alias_input)))

        fd.add_output = add_recorded_output

    def __getattr__(self, op: str) -> Callable[..., NvValue]:
        return self._recorded(
            op, functools.partial(nvfuser.magnitude, self._ops) if op == "abs" else getattr(self._ops, op)
        )

    def add_number_input(self, kind: type) -> NvValue:
        return self.add_input(self._define_scalar(nvfuser.lcdtype_to_nvdtype(kind)))

    def add_input(self, nv_value: NvValue) -> NvValue:
        self.graph.inputs.append(self._remember(nv_value, None))
        return nv_value

    def value_of(self, leaf: object) -> Any:
        if not isinstance(leaf, nvfuser.api().Val):
            return leaf
        if id(leaf) in self._known:
            return self._known[id(leaf)][1]
        # A size taken with a tensor's own method.
        return int(text) if (text := str(leaf)).lstrip("-").isdigit() else Value()

    def _recorded(self, op: str, fn: Callable[..., NvValue]) -> Callable[..., NvValue]:
        def call(*args: object, **kwargs: object) -> NvValue:
            # Thunder's translators pass on the sizes of their proxies.
            args, kwargs = with_torch_sizes(args), {name: with_torch_sizes(value) for name, value in kwargs.items()}
            result = fn(*args, **kwargs)
            keywords = {name: map_leaves(self.value_of, value) for name, value in kwargs.items()}
            node = Node(op, map_leaves(self.value_of, args), keywords)
            # An op with nothing to do returns its operand, and sizes are constants.
            if op not in ("size", "shape") and not all(id(leaf) in self._known for leaf in leaves(result)):
                node.results = map_leaves(lambda leaf: self._remember(leaf, node), result)
                self.graph.nodes.append(node)
            return result

        return call

    def _remember(self, nv_value: NvValue | None, node: Node | None) -> Value:
        value = Value(node=node)
        if nv_value is not None and nv_value.is_tensor():
            value.dtype, value.shape = nvfuser.torch_dtype(nv_value.dtype()), nvfuser.static_shape(nv_value)
            if node is None or not _varies_throughout(node, value.shape):
                value.broadcast = nvfuser.broadcast_dims(nv_value)
        self._known[id(nv_value)] = nv_value, value
        return value


def _varies_throughout(node: Node, shape: tuple[Any, ...]) -> bool:
    """Whether an operand shows that the result has no broadcast dimension. Asking nvFuser means printing it."""
    return node.op in ELEMENTWISE and any(x.dtype and x.shape == shape and not x.broadcast for x in node.operands)
