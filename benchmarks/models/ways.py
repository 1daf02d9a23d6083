"""The ways to run a model. Without a GPU ours is simulated, and the peer generates no code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch

from .definitions import FORMS

# Torch takes a mode or options, and not both, so ours is given the options that each mode stands for.
_OPTIONS_OF_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True, "tune": True},
}


@dataclass(frozen=True)
class Way:
    compiler: Literal["inductor", "backend", "jit"] | None
    mode: str = "default"
    forms: tuple[str, ...] = FORMS
    # For the custom kernels.
    backward: Literal["fused", "original"] = "fused"

    def runner(self, model: Any) -> Any:
        on_gpu = torch.cuda.is_available()
        if self.compiler is None:
            return model
        if self.compiler == "inductor":
            return torch.compile(model, mode=self.mode) if on_gpu else torch.compile(model, backend="aot_eager")
        # Only here, so that a peer's process has an untouched torch.
        import thunder

        import thunder_ext

        if self.compiler == "jit":
            jit = thunder.jit if on_gpu else thunder_ext.testing.simulate
            return jit(model, executors=thunder_ext.Plugin(backward=self.backward).executors())
        options = {**_OPTIONS_OF_MODES[self.mode], "backward": self.backward, "simulate": not on_gpu}
        return torch.compile(model, backend="thunder_ext", options=options)


WAYS = {
    "eager": Way(None, forms=("written",)),
    "liger": Way(None, forms=("custom",)),
    "compile": Way("inductor"),
    "compile-reduce-overhead": Way("inductor", "reduce-overhead"),
    "compile-max-autotune": Way("inductor", "max-autotune"),
    "ours": Way("backend"),
    "ours-original-backward": Way("backend", forms=("custom",), backward="original"),
    "ours-reduce-overhead": Way("backend", "reduce-overhead"),
    "ours-max-autotune": Way("backend", "max-autotune"),
    "jit": Way("jit"),
}
