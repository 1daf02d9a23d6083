"""The FX graphs behind a `thunderfx` function, in the user's terms."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import thunder
import torch
from thunder.core.module import ThunderModule
from torch.fx import GraphModule, Node

from .names import signature_of
from .origins import Origin

_TORCH = os.path.dirname(torch.__file__) + os.sep
_BUILT_IN = ("aten", "prims", "higher_order")
_KINDS = {"._parameters[": "parameter", "._buffers[": "buffer"}


@dataclass(frozen=True)
class Piece:
    """A stretch of one graph: Thunder's if it has a jitted function, and otherwise Inductor's."""

    module: GraphModule
    jitted: Any


@dataclass(frozen=True)
class Graph:
    """What Dynamo captured between two graph breaks."""

    whole: GraphModule
    pieces: list[Piece]
    split_reasons: list[str]
    # The user's name for each of Dynamo's roots that has another.
    roots: dict[str, str]

    def _spelled(self, source: str) -> str:
        """Dynamo's `L['self']._modules['proj']._parameters['weight']` as `proj.weight`."""
        root = next((root for root in self.roots if source.startswith(root)), "")
        source = self.roots.get(root, "") + source.removeprefix(root)
        source = re.sub(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", r".\1", source)
        return re.sub(r"\b[LG]\['(\w+)'\]", r"\1", source).removeprefix(".")

    def inputs(self) -> Iterator[tuple[Node, str, str]]:
        """Each placeholder of a tensor, with the user's name for it and its kind."""
        for node in self.whole.graph.find_nodes(op="placeholder"):
            if isinstance(value_of(node), torch.Tensor):
                source: Any = getattr(getattr(node, "_dynamo_source", None), "name", node.name)
                source = source() if callable(source) else source
                is_held = source.startswith(("G[", *(root for root, name in self.roots.items() if not name)))
                kinds = (kind for mark, kind in _KINDS.items() if mark in source)
                yield node, self._spelled(source), next(kinds, "captured" if is_held else "argument")

    def origin_of(self, node: Node) -> Origin:
        frames = re.findall(r'^\s*File "(.*)", line (\d+)', node.meta.get("stack_trace") or "", re.MULTILINE)
        file, line = ([frame for frame in frames if not frame[0].startswith(_TORCH)] or frames or [(None, 0)])[-1]
        modules = list((node.meta.get("nn_module_stack") or {}).values())
        return Origin(file, int(line) or None, (self._spelled(modules[-1][0]) or None) if modules else None)

    def why_split(self, node: Node) -> str | None:
        return next((reason for reason in self.split_reasons if f"name: {node.name} " in reason), None)


def is_thunderfx(fn: Any) -> bool:
    # By name, since importing thunder.dynamo loads all of Dynamo.
    return any(kind.__name__ == "ThunderFXCompiledObject" for kind in type(fn).__mro__)


def function_of(compiled: Any) -> Any:
    """What was given to `thunderfx`."""
    return getattr(compiled._func, "_orig_mod", None) or getattr(compiled._func, "__wrapped__", compiled._func)


def last_graphs(compiled: Any) -> list[Graph]:
    """The graphs of the last call, in order. The backend also keeps those of other shapes and branches."""
    newest: dict[Any, tuple[int, Any]] = {}
    for info in compiled._backend.subgraph_infos:
        frame = getattr(info.original_graph_module.meta.get("dynamo_compile_id"), "frame_id", id(info))
        # Only Thunder's pieces say when they ran.
        ran = max((thunder.compile_stats(fn).last_trace_host_start for fn in info.thunder_compiled_fns), default=0)
        if ran >= 0 and (ran == 0 or ran >= newest.get(frame, (0, None))[0]):
            newest[frame] = ran, info
    start = next(iter(newest.values()), (0, None))[0]
    return [_graph(info, _roots(function_of(compiled))) for ran, info in newest.values() if ran == 0 or ran >= start]


def _roots(fn: Any) -> dict[str, str]:
    """Dynamo names a value after the locals of the first frame, which is often a decorator's `*args, **kwargs`."""
    entry = fn.forward if isinstance(fn, torch.nn.Module) else fn
    roots, passed = {}, list(signature_of(fn).parameters)
    rest: str | None = "args"
    keywords: str | None = "kwargs"
    if isinstance(fn, torch.nn.Module) and str(getattr(entry, "__module__", "")).startswith("torch."):
        # One of torch's own modules is called through such a wrapper of Dynamo's.
        roots["L['fn']"] = ""
    elif (code := getattr(entry, "__code__", None)) is not None:
        named, rest, keywords = inspect.getargs(code)
        if hasattr(entry, "__self__"):
            roots[f"L[{named[0]!r}]" if code.co_argcount else f"L[{rest!r}][0]"] = ""
            passed.insert(0, "")
        passed = passed[code.co_argcount :] if hasattr(entry, "__wrapped__") else []
    # `L['kwargs']['mask']` becomes `L['mask']`.
    return roots | {f"L[{rest!r}][{n}]": name for n, name in enumerate(passed)} | {f"L[{keywords!r}]": "L"}


def _graph(info: Any, roots: dict[str, str]) -> Graph:
    split = info.split_graph_module
    called = [getattr(split, node.target) for node in split.graph.nodes if node.op == "call_module"]
    pieces = [
        Piece(thunder.compile_data(piece).fn, piece)
        if isinstance(piece, ThunderModule)
        else Piece(getattr(piece, "graph_module", piece), None)
        for piece in called
    ]
    reasons = [f"{reason.info} {reason.exception or ''}".strip() for reason in info.split_reasons]
    return Graph(info.original_graph_module, pieces, reasons, roots)


def value_of(node: Node) -> Any:
    return node.meta.get("example_value")


def nodes_by_line(module: GraphModule) -> dict[tuple[str, int], Node]:
    """The node behind each (file, line) of the generated code, also of checkpointed subgraphs."""
    found = {}
    for inner in module.modules():
        if isinstance(inner, GraphModule):
            code, nodes = inner.forward.__code__, list(inner.graph.nodes)
            for offset, index in inner._lineno_map.items():
                if index is not None:
                    found[code.co_filename, code.co_firstlineno + offset] = nodes[index]
    return found


def custom_op_of(node: Node) -> tuple[str, str] | None:
    """The ("ns::name", overload) that a node calls, unless it is one of torch's own."""
    if isinstance(node.target, torch._ops.OpOverload):
        name, overload = node.target._schema.name, node.target._overloadname
    elif isinstance(node.target, torch._ops.OpOverloadPacket):
        name, overload = node.target._qualified_op_name, "default"
    else:
        return None
    return None if name.partition("::")[0] in _BUILT_IN else (name, overload)
