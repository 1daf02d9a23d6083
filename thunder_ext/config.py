"""The settings of one compiled function, and checking those that a user gives."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import OptionError
from .upstream import compilation

SWITCHES = ("strict", "tune", "fast_math")
_ONLY_OF_A_PLUGIN = ("require", "backward", "derive", "options")
_PREFIX = "thunder_ext_"
# One letter off. Other executors have options too.
_ALIKE = 0.9
# A compile option for `testing.check`, which makes a comparison of its own.
UNAUDITED = "thunder_ext.unaudited"


@dataclass(frozen=True)
class Settings:
    strict: bool
    tune: bool
    fast_math: bool
    # Whether `require` is given, so that tuning may not choose the unfused ops.
    must_fuse: bool
    audits: bool

    @classmethod
    def current(cls) -> Settings:
        """While compiling. An option of `thunder.jit` comes before the `Plugin`."""

        def setting(name: str, default: bool = False) -> bool:
            option = compilation.option(_PREFIX + name, f"thunder_ext's setting `{name}`.")
            asked = any(getattr(executor, name, False) for executor in compilation.executors())
            return asked or default if option is None else option

        always_strict = os.environ.get("THUNDER_EXT_STRICT", "0") not in ("", "0")
        must_fuse = any(getattr(executor, "requirement", False) for executor in compilation.executors())
        audits = not compilation.option(UNAUDITED, "Do not compare ops with their originals.")
        return cls(setting("strict", always_strict), setting("tune"), setting("fast_math"), must_fuse, audits)


def check_names(given: Iterable[str], known: Iterable[str], subject: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            remedy = f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(known)}."
            raise OptionError(f"{subject}: {name!r} is an unknown option. {remedy}")


def check_switch(name: str, value: object, subject: str) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{subject}: {name}={value!r} is of type {type(value).__name__}. Pass True or False.")
    return value


def check_jit_options(options: Mapping[str, object]) -> None:
    """Those among the keywords of `thunder.jit` that are thunder_ext's."""
    for name in options:
        # Thunder takes any keyword, and would ignore these and their misspellings.
        near = difflib.get_close_matches(name.removeprefix(_PREFIX), (*SWITCHES, *_ONLY_OF_A_PLUGIN), 1, _ALIKE)
        bare = near[0] if near else None
        if bare in SWITCHES and name != _PREFIX + bare:
            raise OptionError(f"thunder.jit: {name!r} is an unknown option. Did you mean {_PREFIX + bare!r}?")
        if bare in _ONLY_OF_A_PLUGIN:
            given = "..." if bare == "options" else f"{bare}=..."
            raise OptionError(
                f"thunder.jit: {name!r} is an unknown option. Pass executors=Plugin({given}).executors()."
            )
    ours = {name: value for name, value in options.items() if name.startswith(_PREFIX)}
    check_names(ours, [_PREFIX + name for name in SWITCHES], "thunder.jit")
    for name, value in ours.items():
        check_switch(name, value, "thunder.jit")


def cache_directory() -> Path:
    base = os.environ.get("THUNDER_EXT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "thunder_ext")
    return Path(base).expanduser()


def cache_limit() -> int:
    """The most bytes of kernels that are kept on disk."""
    given = os.environ.get("THUNDER_EXT_CACHE_MB") or "1024"
    if not given.isdecimal():
        raise OptionError(
            f"THUNDER_EXT_CACHE_MB is {given!r}. Set it to a whole number of megabytes, or 0 for no cache."
        )
    return int(given) * 2**20
