"""What tuning chose, kept on disk: one small file per choice, replaced whole, so that processes cannot mix writes."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..cache import replace_file
from ..config import cache_directory
from .kernels import Plan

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


def _path(key: Mapping[str, Any]) -> Path:
    return directory() / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()}.json"


# Choices that could not be written, so that equal layers are still tuned once.
_unsaved: dict[Path, Choice] = {}


def load(key: Mapping[str, Any]) -> Choice | None:
    """None if there is no choice, or none that can be read."""
    path = _path(key)
    try:
        stored = json.loads(path.read_text())
        if stored["format"] != FORMAT or stored["key"] != key:
            return None
        plans = None if stored["plans"] is None else [*map(_plan, stored["plans"])]
        return Choice(plans, float(stored["us"]), float(stored["stock_us"]))
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return _unsaved.get(path)


def _plan(stored: Any) -> Plan:
    knobs = None if stored["knobs"] is None else tuple((name, int(value)) for name, value in stored["knobs"].items())
    return Plan(tuple(map(str, stored["enable"])), tuple(map(str, stored["disable"])), knobs)


def save(key: Mapping[str, Any], choice: Choice) -> None:
    plans = (
        None
        if choice.plans is None
        else [
            {"enable": p.enable, "disable": p.disable, "knobs": None if p.knobs is None else dict(p.knobs)}
            for p in choice.plans
        ]
    )
    text = json.dumps({"format": FORMAT, "key": key, "plans": plans, "us": choice.us, "stock_us": choice.stock_us})
    path = _path(key)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text.encode())
    except OSError as error:
        _unsaved[path] = choice
        warnings.warn(
            f"Tuning's choices cannot be kept in {path.parent} ({error.strerror}), so each process tunes again. "
            "Set THUNDER_EXT_CACHE to a folder that can be written.",
            stacklevel=1,
        )
