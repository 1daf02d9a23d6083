"""What tuning chose, kept on disk: one small file per choice, replaced whole, so that processes cannot mix writes."""

from __future__ import annotations

import hashlib
import json
import uuid
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..cache import own_source
from ..config import cache_directory
from ..ir.program import Program, TensorInput
from .compiling import Plan
from .repeating import machine

T = TypeVar("T")

FORMAT = 1


@dataclass(frozen=True)
class Choice:
    # One per stage; None to run the original ops.
    plans: Sequence[Plan] | None
    us: float
    # The time of nvFuser's own choices.
    stock_us: float

    def __str__(self) -> str:
        how = "unfused" if self.plans is None else "; then ".join(map(_describe, self.plans))
        return f"{how}: {self.us:.1f} µs, against {self.stock_us:.1f} µs by nvFuser's own schedule"


def _describe(plan: Plan) -> str:
    knobs = " ".join(f"{name}={value}" for name, value in plan.knobs or ())
    return ", ".join([knobs or "nvFuser's own schedule", *plan.enable])


def directory() -> Path:
    return cache_directory() / "tuning"


def key_for(programs: Sequence[Program], device: torch.device) -> dict[str, object]:
    """Equal on equal GPUs. A knob's meaning may change with this package's source, whatever its version says."""
    return {**machine(device), "thunder_ext": own_source(), "programs": [*map(_on_any_gpu, programs)]}


def _on_any_gpu(program: Program) -> str | None:
    inputs = [
        replace(given, spec=replace(given.spec, device=torch.device(given.spec.device.type)))
        if isinstance(given, TensorInput)
        else given
        for given in program.inputs
    ]
    return replace(program, inputs=inputs).fingerprint


def _path(key: Mapping[str, object]) -> Path:
    return directory() / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()}.json"


# Choices that could not be written, so that equal layers are still tuned once.
_unsaved: dict[Path, Choice] = {}


def load(key: Mapping[str, object]) -> Choice | None:
    """None if there is no choice, or none that can be read."""
    path = _path(key)
    try:
        # Reading a pipe would wait for ever.
        stored = json.loads(path.read_bytes() if path.is_file() else b"")
        if stored["format"] != FORMAT or stored["key"] != json.loads(json.dumps(key)):
            raise ValueError("it is for something else")
        plans = None if stored["plans"] is None else [*map(_plan, stored["plans"])]
        return Choice(plans, float(stored["us"]), float(stored["stock_us"]))
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return _unsaved.get(path)


def _plan(stored: Any) -> Plan:
    def each(kind: type[T], values: object) -> tuple[T, ...]:
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise TypeError(f"not a list of {kind.__name__}")
        return tuple(values)

    knobs = stored["knobs"]
    knobs = None if knobs is None else tuple(zip(knobs, each(int, [*knobs.values()])))
    return Plan(each(str, stored["enable"]), each(str, stored["disable"]), knobs)


def _as_json(plan: Plan) -> dict[str, object]:
    return {"enable": plan.enable, "disable": plan.disable, "knobs": None if plan.knobs is None else dict(plan.knobs)}


def _replace(path: Path, text: str) -> None:
    """Unlike a kernel, a choice is no code, so its mode follows the umask and a team can share it."""
    draft = path.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with draft.open("x") as file:
            file.write(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save(key: Mapping[str, object], choice: Choice) -> None:
    plans = None if choice.plans is None else [*map(_as_json, choice.plans)]
    text = json.dumps({"format": FORMAT, "key": key, "plans": plans, "us": choice.us, "stock_us": choice.stock_us})
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, text)
    except OSError as error:
        _unsaved[path] = choice
        warnings.warn(
            f"Tuning's choices cannot be kept in {path.parent} ({error.strerror}), so each process tunes again. "
            "Set THUNDER_EXT_CACHE to a folder that can be written.",
            stacklevel=1,
        )
