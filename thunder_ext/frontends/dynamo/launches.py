"""A bare launch of a Triton kernel in Dynamo's graph, as a custom op that writes in place."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ...deriving.reference import Derived
from ...deriving.refusal import Refused
from ...errors import DerivationError, UnsupportedCallError, brief
from ...reasons import Reason
from ...upstream import fakes, graphs, kernel_nodes, library, triton
from .ops import Amount, Op, examples_in

NOT_DERIVED = Reason("it launches a Triton kernel, and `derive` is off")
_UNKNOWN_NUMBER = Reason("it launches a Triton kernel with a number that depends on the data")
_DIFFERENTIATED = Reason("its Triton kernel overwrites a tensor that needs a gradient")


@dataclass(frozen=True)
class _Form:
    """What equal launches have in common. The op takes the tensors, the numbers, the grids and the strides."""

    # For each tensor, the kernel's parameters that get it.
    tensors: tuple[tuple[str, ...], ...]
    # Each parameter with its type in a schema.
    numbers: tuple[tuple[str, str], ...]
    written: frozenset[str]


@dataclass(frozen=True)
class _Defined:
    op: library.OpOverload
    # It does what the op does, without the dispatcher, which would count the writes where eager does not.
    run: Callable[..., None]


_lock = threading.Lock()
_defined: dict[object, _Defined] = {}


def as_custom_op(op: Op) -> Op:
    """Or else the op as it is, with the reason."""
    try:
        return _converted(op)
    except Refused as refused:
        return op.as_it_is(Reason(f"its {refused}"))
    except Exception as error:
        return op.as_it_is(Reason(f"it launches a Triton kernel in a way that cannot be followed ({brief(error)})"))


def _converted(op: Op) -> Op:
    kernel, constants, varying, grids = kernel_nodes.parts_of(op.kwargs)
    groups: dict[Node, list[str]] = {}
    for name, value in varying.items():
        if examples_in(value):
            groups.setdefault(value, []).append(name)
    numbers = {name: value for name, value in varying.items() if not examples_in(value)}
    examples = {name: graphs.value_of(node) for name, node in kernel_nodes.parts_of(op.node.kwargs)[2].items()}
    if any(graphs.data_symbols(example) for example in examples.values()):
        return op.as_it_is(_UNKNOWN_NUMBER)
    hinted = {name: x if isinstance(x, torch.Tensor) else graphs.hint_of(x) for name, x in examples.items()}
    # It is slow to import, and most graphs have no launch.
    from ...deriving.launches import written_parameters

    written: set[str] = set()
    with triton.launches_go_to(lambda launch: written.update(written_parameters(launch))):
        kernel_nodes.launch(kernel, [(1,)], constants | hinted)
    if op.modes.grad and any(examples[name].requires_grad for name in written):
        return op.as_it_is(_DIFFERENTIATED)
    if not written:
        return op.as_it_is(Reason("its Triton kernel writes no tensor"))
    kinds = {name: {int: "SymInt", float: "float", bool: "bool"}[type(hinted[name])] for name in numbers}
    form = _Form(tuple(map(tuple, groups.values())), tuple(kinds.items()), frozenset(written))
    defined = _define(kernel, constants, form)
    strides = [_amount(stride, op.node) for node in groups for stride in graphs.value_of(node).stride()]
    args = (*groups, *numbers.values(), [size for grid in grids for size in (*grid, 1, 1)[:3]], strides)
    # Autograd does not see a launch.
    modes = dataclasses.replace(op.modes, grad=False)
    return Op(op.node, defined.run, defined.op, args, {}, modes, defined.op)


def _amount(size: int | torch.SymInt, node: Node) -> int | Amount:
    if isinstance(expression := graphs.expression_of(size), int):
        return expression
    inputs = (graphs.value_of(each) for each in node.graph.find_nodes(op="placeholder"))
    if not expression.free_symbols <= {graphs.expression_of(x) for x in inputs if isinstance(x, torch.SymInt)}:
        raise Refused("gets a tensor whose strides the graph's inputs do not decide")
    return Amount(expression)


def _define(kernel: triton.Kernel, constants: Mapping[str, object], form: _Form) -> _Defined:
    name = re.sub(r"\W", "_", triton.name_of(kernel), flags=re.ASCII).strip("_") or "kernel"
    with _lock:
        if (key := (kernel_nodes.identity_of(kernel), repr(constants), form)) not in _defined:
            launch = _launcher(kernel, constants, form)
            taken = {library.name_of(each.op) for each in _defined.values()}
            names = (f"{triton.NAMESPACE}::{name}{f'_{n}' if n > 1 else ''}" for n in range(1, len(taken) + 2))
            schema, mutated = _schema(form)
            free = next(each for each in names if each not in taken)
            made = torch.library.custom_op(free, launch, mutates_args=mutated, schema=schema)
            _defined[key] = _Defined(library.overload_of(made), _also_on_the_cpu(launch))
        return _defined[key]


def _schema(form: _Form) -> tuple[str, list[str]]:
    originals = [*(names[0] for names in form.tensors), *(name for name, _ in form.numbers)]
    is_plain = all(name.isascii() and not name.startswith("launch_") for name in originals)
    names = originals if is_plain else [f"argument{number}" for number in range(len(originals))]
    is_written = [not form.written.isdisjoint(group) for group in form.tensors]
    kinds = [f"Tensor(a{number}!)" if written else "Tensor" for number, written in enumerate(is_written)]
    kinds += [kind for _, kind in form.numbers]
    listed = ", ".join(f"{kind} {name}" for kind, name in zip(kinds, names))
    mutated = [name for name, written in zip(names, is_written) if written]
    return f"({listed}, SymInt[] launch_grids, SymInt[] launch_strides) -> ()", mutated


def _launcher(kernel: triton.Kernel, constants: Mapping[str, object], form: _Form) -> Callable[..., None]:
    def launch(*args: Any) -> None:
        *values, sizes, all_strides = args
        given, strides = values[: len(form.tensors)], iter(all_strides)
        # Dynamo has put these strides among the kernel's numbers.
        ready = [_with_strides(tensor, [next(strides) for _ in tensor.shape]) for tensor in given]
        named = {name: tensor for names, tensor in zip(form.tensors, ready) for name in names}
        named |= {name: value for (name, _), value in zip(form.numbers, values[len(given) :])}
        grids = [tuple(sizes[start : start + 3]) for start in range(0, len(sizes), 3)]
        kernel_nodes.launch(kernel, grids, {**constants, **named})
        for names, tensor, used in zip(form.tensors, given, ready):
            if used is not tensor and not form.written.isdisjoint(names):
                tensor.copy_(used)

    return launch


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    if all(size == 1 or own == wanted for size, own, wanted in zip(tensor.shape, tensor.stride(), strides)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return distinct.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)


def _also_on_the_cpu(launch: Callable[..., None]) -> Callable[..., None]:
    """So that a simulation gets past a launch that does not fuse."""
    derived = Derived(launch)

    def run(*args: Any) -> None:
        if args[0].device.type != "cpu" or not fakes.is_plain_tensor(args[0]):
            launch(*args)
            return
        try:
            derived(*args)
        except DerivationError as refusal:
            try:
                launch(*args)
            except RuntimeError as error:
                if not triton.lacks_a_gpu(error):
                    raise
                raise UnsupportedCallError(f"A kernel that runs as it is needs a GPU. This {refusal}") from None

    return run
