"""`torch.compile(model, backend="thunder_ext")`. Torch imports this through its entry point."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from .config import check_names, check_switch
from .errors import OptionError
from .frontends.dynamo.backend import Backend
from .frontends.dynamo.compiler import Compiler
from .plugin import OPTIONS, Plugin
from .upstream import dynamo

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SUBJECT = 'torch.compile(backend="thunder_ext")'
_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}

# Functions with equal options share Dynamo's compilations, as the layers of a model do that are compiled one by one.
_compilers: weakref.WeakKeyDictionary[Compiler, object] = weakref.WeakKeyDictionary()


def backend_for(mode: str = "default", options: Mapping[str, Any] | None = None) -> Backend:
    if mode not in _MODES:
        raise OptionError(f"{_SUBJECT}: mode={mode!r} is unknown. The modes are {', '.join(_MODES)}.")
    if not isinstance(options, (Mapping, type(None))):
        raise OptionError(f"{_SUBJECT}: options is a {type(options).__name__}. Pass a dict.")
    given = {**_MODES[mode], **(options or {})}
    check_names(given, (*OPTIONS, "simulate", "cuda_graphs"), _SUBJECT)
    ways = {name: check_switch(name, given.pop(name, False), _SUBJECT) for name in ("simulate", "cuda_graphs")}
    try:
        plugin = Plugin(**given)
    except OptionError as error:
        raise OptionError(f"{_SUBJECT}: {str(error).removeprefix('Plugin: ')}") from None
    compiler = next((known for known, settings in _compilers.items() if settings == (plugin.settings, ways)), None)
    if compiler is None:
        compiler = plugin.compiler(**ways)
        _compilers[compiler] = plugin.settings, ways
    return Backend(compiler)


class _Settings(TypedDict, total=False):
    mode: str
    options: Mapping[str, object] | None


def backend(
    graph: torch.fx.GraphModule, example_inputs: Sequence[object], **settings: Unpack[_Settings]
) -> Callable[..., object]:
    """For callers other than `torch.compile`, which gets a `Backend` for each function."""
    return backend_for(**settings)(graph, example_inputs)


def _serve(given: dynamo.TorchsBackend) -> Backend | None:
    return None if (settings := dynamo.settings_for_us(given)) is None else backend_for(**settings)


dynamo.serve_torch_compile(_serve)
