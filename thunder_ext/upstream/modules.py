"""Following a jitted module whose parts are replaced. Thunder keeps those that it had when it was jitted."""

from __future__ import annotations

import itertools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .compilation import jitted_module, transforms_define

_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks", *_BACKWARD_HOOKS)


class _Watch:
    def __init__(self, jitted: Any) -> None:
        self._model, self._submodules = jitted._model, jitted._module_cache
        self._kept = jitted._overrides_parameters, jitted._overrides_buffers
        # How often the module has changed in a way that calls for a new trace.
        self._edition = 0
        self._look()
        for kept, own in zip(self._kept, self._tensors):
            for name in [name for name in kept if name in own and kept[name] is not own[name]]:
                if _kind(kept[name]) != _kind(own[name]):
                    kept[name] = own[name]
                else:
                    # Either may be the newer one: the jitted module's own `load_state_dict` assigns to its copy.
                    warnings.warn(
                        f"`{name}` was replaced between jitting and the first call, and the jitted module's is not "
                        "the module's. To use the module's, jit it again.",
                        stacklevel=1,
                    )

    def _look(self) -> None:
        model = self._model
        self._modules = modules = [*model.modules()]
        self._tables = [table for m in modules for table in map(vars(m).get, _TABLES) if isinstance(table, dict)]
        functions = [(vars(m), name) for m in modules for name, value in vars(m).items() if callable(value)]
        functions += [(vars(m), "forward") for m in modules]
        self._owners, self._names = [owner for owner, _ in functions], [name for _, name in functions]
        self._parts = self._current_parts()
        self._tensors = [dict(named(remove_duplicate=False)) for named in (model.named_parameters, model.named_buffers)]
        self._submodules.clear()
        self._submodules.update(model.named_modules())
        for name, module in self._submodules.items():
            if any(map(vars(module).get, _BACKWARD_HOOKS)):
                warnings.warn(
                    f"`{name or type(module).__name__}` has a backward hook, which Thunder does not run. Remove it, or "
                    "put it on a module that calls the jitted one.",
                    stacklevel=1,
                )

    def _current_parts(self) -> list[Any]:
        values = itertools.chain.from_iterable(map(dict.values, filter(None, self._tables)))
        return [*values, *map(dict.get, self._owners, self._names), *map(type, self._modules)]

    def edition(self) -> int:
        """Also hands Thunder the tensors that are new. The prologue's other checks tell whether they fit."""
        parts = self._current_parts()
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            old_parts, old_tensors = self._parts, self._tensors
            self._look()
            self._edition += _outline(self._parts) != _outline(old_parts)
            for kept, old, new in zip(self._kept, old_tensors, self._tensors):
                for name in old.keys() - new.keys():
                    kept.pop(name, None)
                kept.update({name: tensor for name, tensor in new.items() if tensor is not old.get(name)})
        return self._edition


def _kind(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.dtype, tensor.device


def _outline(parts: list[Any]) -> list[Any]:
    """What a trace depends on: of the tensors only which are one and the same, and every other part itself."""
    first: dict[int, int] = {}
    return [(first.setdefault(id(p), len(first)),) if isinstance(p, torch.Tensor) else id(p) for p in parts]


def edition_of_jitted() -> Callable[[], int] | None:
    """While compiling: what tells how often the jitted module has changed. None if there is none to follow."""
    jitted = jitted_module()
    # Sharding and quantizing give the jitted module tensors of its own.
    if jitted is None or transforms_define("transform_module") or isinstance(jitted._model, torch.fx.GraphModule):
        return None
    if "_thunder_ext_watch" not in vars(jitted):
        jitted._thunder_ext_watch = _Watch(jitted)
    return jitted._thunder_ext_watch.edition
