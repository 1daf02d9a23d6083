"""The user's names for the inputs and modules of Dynamo's graphs."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from ..frontends.dynamo import log
from ..upstream import graphs
from ..upstream.frames import Frame


def signature_of(fn: Callable[..., object]) -> inspect.Signature:
    try:
        return inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    except (TypeError, ValueError):
        return inspect.signature(lambda *args, **kwargs: None)


def state_of(fn: Callable[..., object]) -> list[tuple[str, str, torch.Tensor]]:
    """The name, kind and value of each parameter and buffer. A tied one comes under each of its names."""
    if not isinstance(module := getattr(fn, "__self__", fn), torch.nn.Module):
        return []
    kinds = {"parameter": module.named_parameters, "buffer": module.named_buffers}
    return [(name, kind, x) for kind, find in kinds.items() for name, x in find(remove_duplicate=False)]


class Names:
    """For one run of a graph. Dynamo names a value after the variables of the frame that it compiled."""

    def __init__(self, fn: Callable[..., object], visit: log.Visit, is_first: bool) -> None:
        frame: Frame = visit.graph.frame
        held = {id(tensor): (name, kind) for name, kind, tensor in reversed(state_of(fn))}
        given = zip(visit.schedule.inputs, visit.arguments)
        self._state = {node: held[identity] for node, identity in given if isinstance(node, Node) and identity in held}
        self._roots = _roots(fn, frame) if is_first else [(f"L[{name!r}]", "L") for name in _rest_of(frame)[1:]]
        if (owner := self._owner(frame)) is not None:
            self._roots.insert(0, owner)
        self._arguments = tuple(f"L[{name!r}]" for name in (*inspect.getargs(frame.code).args, *_rest_of(frame)))

    def _owner(self, frame: Frame) -> tuple[str, str] | None:
        """A layer's frame serves all the layers. Its weights tell which one this is."""
        for node, (name, _) in self._state.items():
            root, _, rest = graphs.as_written(graphs.spelling_of(node)).partition(".")
            if root == "self" and f".{name}".endswith(f".{rest}"):
                return "L['self']", name.removesuffix(rest).removesuffix(".")
        return ("L['self']", "") if "self" in frame.code.co_varnames[:1] else None

    def written(self, spelling: str) -> str:
        return graphs.as_written(spelling, self._roots)

    def input(self, node: Node) -> tuple[str, str]:
        """Its name and kind."""
        if node in self._state:
            return self._state[node]
        spelling = graphs.spelling_of(node)
        marks = {"._parameters[": "parameter", "._buffers[": "buffer"}
        is_argument = spelling.startswith(self._arguments) and not self.is_of_the_module(spelling)
        kind = next(
            (kind for mark, kind in marks.items() if mark in spelling), "argument" if is_argument else "captured"
        )
        return self.written(spelling), kind

    def is_of_the_module(self, spelling: str) -> bool:
        return next(
            (name for root, name in self._roots if spelling.startswith(root)), None
        ) == "" or spelling.startswith("L['self']")

    def module(self, node: Node) -> str | None:
        spelling = graphs.module_of(node)
        return self.written("L['self']" if spelling is None and self._is_a_layer else spelling or "") or None

    @property
    def _is_a_layer(self) -> bool:
        return any(root == "L['self']" and name for root, name in self._roots)


def _rest_of(frame: Frame) -> Sequence[str]:
    """The names of its `*args` and `**kwargs`, if it has both."""
    _, rest, keywords = inspect.getargs(frame.code)
    return (rest, keywords) if rest and keywords else [name for name in (rest, keywords) if name][:1]


def _roots(fn: Callable[..., object], frame: Frame) -> list[tuple[str, str]]:
    """The first frame often takes `*args, **kwargs`: a decorator, Dynamo's wrapper, or `thunder.jit`'s."""
    inner = inspect.unwrap(fn.forward if isinstance(fn, torch.nn.Module) else fn)
    code, (named, rest, keywords) = getattr(inner, "__code__", None), inspect.getargs(frame.code)
    roots = [(f"L[{keywords!r}]", "L")]
    if frame.code is code:
        return roots
    passed = [p for p in signature_of(fn).parameters.values() if p.kind <= p.VAR_POSITIONAL]
    names = [parameter.name for parameter in passed if parameter.kind < parameter.VAR_POSITIONAL]
    more = [f"{parameter.name}[{n}]" for parameter in passed[len(names) :] for n in range(len(frame.arguments))]
    is_method = not frame.is_an_entry
    owner = [""] if is_method and isinstance(getattr(fn, "__self__", fn), torch.nn.Module) else []
    roots += [(f"L[{rest!r}][{n}]", name) for n, name in enumerate([*owner, *names, *more][len(named) :])]
    enclosing = getattr(code, "co_freevars", ())
    roots += [(f"L['fn'].__closure__[{n}].cell_contents", name) for n, name in enumerate(enclosing)]
    return [*roots, ("L['fn'].__globals__", "G"), ("L['fn'].__self__", ""), ("L['fn']", "")]


def root_of(name: str) -> str:
    """The parameter that an argument's name begins with."""
    return re.split(r"[.\[]", name)[0]
