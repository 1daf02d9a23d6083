"""What torch's dispatcher and autograd know about an op."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.attention
from torch._library.custom_ops import CustomOpDef, _maybe_get_opdef
from torch._library.utils import has_fake_kernel
from torch._ops import OpOverload, OpOverloadPacket

__all__ = ["CustomOpDef", "OpOverload", "OpOverloadPacket", "has_fake_kernel"]

# What is called, and is the key of a registration.
Target = OpOverload | type[torch.autograd.Function]

REQUIRED = inspect.Parameter.empty
_TORCHS_NAMESPACES = ("aten", "prims", "prim", "profiler", "inductor", "streams", "fsdp", "symm_mem", "_dtensor")


class FunctionContext(Protocol):
    """The `ctx` of an autograd.Function. Torch's own class declares only some of these."""

    needs_input_grad: tuple[bool, ...]
    save_for_backward: Callable[..., None]
    mark_non_differentiable: Callable[..., None]
    set_materialize_grads: Callable[[bool], None]
    maybe_clear_saved_tensors: Callable[[], None]


@dataclass(frozen=True)
class Parameter:
    """One argument of an op. `type` is spelled as in a schema, and `default` is `inspect.Parameter.empty` if none."""

    name: str
    type: str = "Any"
    default: object = REQUIRED
    keyword_only: bool = False
    mutated: bool = False
    # The N of `int[N]`, for which one number stands for N equal ones.
    length: int | None = None

    @property
    def takes_number(self) -> bool:
        return self.type.removeprefix("Optional[").rstrip("]") in ("float", "int", "SymInt", "number")


def overload_of(op: CustomOpDef) -> OpOverload:
    return op._opoverload


def definition_of(op: OpOverload) -> CustomOpDef | None:
    """The object that the `custom_op` decorator returned, if it made the op."""
    return _maybe_get_opdef(op)


def cuda_kernel_of(op: OpOverload) -> Callable[..., object] | None:
    """The Python function that `custom_op` or `triton_op` runs on a GPU."""
    kernels = {} if (definition := definition_of(op)) is None else definition._backend_fns
    if (wrapper := kernels.get("cuda") or kernels.get(None)) is None:
        return None
    return inspect.getclosurevars(inspect.unwrap(wrapper)).nonlocals.get("fn")


def has_own_cpu_kernel(op: OpOverload) -> bool:
    """Whether a `custom_op` runs another function on the CPU than on a GPU."""
    kernels = {} if (definition := definition_of(op)) is None else definition._backend_fns
    return "cpu" in kernels or (None in kernels and "cuda" in kernels)


def backward_of(op: OpOverload) -> Callable[..., object] | None:
    """What was given to the `register_autograd` of a `custom_op` or `triton_op`."""
    return None if (definition := definition_of(op)) is None else definition._backward_fn


def name_of(op: OpOverload | OpOverloadPacket) -> str:
    return op._schema.name if isinstance(op, OpOverload) else op._qualified_op_name


def is_custom(name: str) -> bool:
    """For an op's name or namespace: whether it is not one of torch's own."""
    namespace = name.partition("::")[0]
    return namespace not in _TORCHS_NAMESPACES and "c10d" not in namespace


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def schema_text(op: OpOverload) -> str:
    return str(op._schema)


def parameters(op: OpOverload) -> tuple[Parameter, ...]:
    def read(argument: Any) -> Parameter:
        kind = str(argument.real_type)
        default = argument.default_value if argument.has_default_value() else REQUIRED
        if isinstance(default, int):
            default = _numbered(kind, default)
        mutated = argument.alias_info is not None and argument.alias_info.is_write
        return Parameter(argument.name, kind, default, argument.kwarg_only, mutated, argument.N)

    return tuple(map(read, op._schema.arguments))


def _numbered(kind: str, number: int) -> object:
    """A schema stores a default dtype, layout or memory format as its number."""
    if "ScalarType" in kind:
        return torch.ops.aten.empty.memory_format([], dtype=number, device="meta").dtype
    if "MemoryFormat" in kind:
        return (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)[number]
    return torch.strided if "Layout" in kind and number == 0 else number


def return_aliases(op: OpOverload) -> tuple[int | None, ...]:
    """For each return value, the argument whose memory it shares, if any."""
    sets = [set(a.alias_info.before_set) if a.alias_info else set() for a in op._schema.arguments]

    def source(value: torch.Argument) -> int | None:
        if value.alias_info is None:
            return None
        named = [i for i, names in enumerate(sets) if names & set(value.alias_info.before_set)]
        # A list of views has its annotation on the elements, where Python cannot read it.
        return named[0] if named else next((i for i, names in enumerate(sets) if names), None)

    return tuple(map(source, op._schema.returns))


def choose_overload(packet: OpOverloadPacket, args: Sequence[object], kwargs: dict[str, object]) -> OpOverload:
    """The overload that calling the packet would run."""
    return getattr(packet, torch._C._jit_resolve_packet(name_of(packet), *args, **kwargs))


def is_composite(op: OpOverload) -> bool:
    """Whether the op is only a name for other ops, through which autograd sees."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def has_declared_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    return _get_effect(op) is not None


@dataclass(frozen=True)
class Formula:
    """The two functions given to `register_autograd`."""

    setup_context: Callable[..., None] | None
    backward: Callable[..., object] | None


def formula_of(node: torch.autograd.graph.Node) -> Formula | None:
    """The formula behind an autograd node; None if the node is of another kind, as a C++ one is."""
    if node.name().split("::")[-1] in ("WarnNotImplemented", "NotImplemented", "Error"):
        return Formula(None, None)
    backward = getattr(getattr(node, "_forward_cls", None), "backward", None)
    # For `Library.define` ops, only the closure of the generated class holds them. Tensor lists add a wrapper.
    while getattr(backward, "__module__", None) == "torch._library.autograd":
        assert backward is not None
        held = inspect.getclosurevars(backward).nonlocals
        if "info" in held:
            return Formula(held["info"]._setup_context_fn, held["info"]._backward_fn)
        backward = held.get("orig_backward")
    return None


def graph_is_retained() -> bool:
    """Inside a backward pass, whether it was started with `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def computes_all_gradients() -> bool:
    """Inside a backward: whether it is a plain `backward()`, and not asked for the gradients of chosen tensors."""
    return bool(torch.autograd._is_checkpoint_valid())


def copy_each(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """In one launch, where their dtypes and layouts allow it."""
    if len(destinations) == 1:
        destinations[0].copy_(sources[0])
    else:
        torch._foreach_copy_(destinations, sources)


def all_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def has_schema(op: OpOverload, text: str) -> bool:
    """Whether the op's names, types, defaults and mutations are those of `text`, however it spells its alias sets."""

    def facts(schema: torch.FunctionSchema) -> list[object]:
        def of(value: torch.Argument) -> tuple[object, ...]:
            mutated = value.alias_info is not None and value.alias_info.is_write
            return (
                value.name,
                str(value.type),
                value.has_default_value(),
                value.default_value,
                value.kwarg_only,
                mutated,
            )

        return [[*map(of, schema.arguments)], [of(value)[1:] for value in schema.returns]]

    return facts(op._schema) == facts(torch._C.parse_schema(text))


def has_attention_kernel(*args: Any, **kwargs: Any) -> bool:
    """Whether attention would run as one kernel, and not store its whole matrix."""
    if not torch.backends.cuda.math_sdp_enabled():
        # The user has chosen the kernels, and torch would raise if none of the rest fits.
        return False
    return bool(torch._fused_sdp_choice(*args, **kwargs) != torch.nn.attention.SDPBackend.MATH.value)


def hidden_score(*args: Any, **kwargs: Any) -> float:
    """What this call of attention adds to a score that its mask hides. It shows where a query sees no key at all."""
    with contextlib.suppress(RuntimeError):
        if torch._fused_sdp_choice(*args, **kwargs) == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value:
            return -65504.0
    return -math.inf


def watches_gradient(tensor: torch.Tensor | None) -> bool:
    """Whether the user wants to see its gradient. Torch's own hooks, such as FSDP's, only wait for a backward."""
    if tensor is None or not (tensor.retains_grad or tensor._backward_hooks):
        return False
    hooks = (getattr(hook, "func", hook) for hook in (tensor._backward_hooks or {}).values())
    return tensor.retains_grad or any(not str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)
