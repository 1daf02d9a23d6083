"""A batch of cases, each in a process of its own: they compile side by side, and are then timed one by one."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..measuring import cache_variables
from .cases import Case

Row = dict[str, Any]

_WORKER = ("-m", f"{__package__}.worker")
_TIMING_LIMIT_SECONDS = 60
_LOG_END_CHARACTERS = 4000
# A line of the log that has one of these tells of a case that is slower than it should be.
_SIGNS_OF_FALLBACK = ("FallbackWarning", "skipping cudagraphs", "hit config.recompile_limit")


@dataclass(frozen=True)
class Settings:
    caches: Path | None = None
    profiles: Path | None = None
    limit_s: float = math.inf


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _environment(caches: Path, at_once: int) -> dict[str, str]:
    paths = filter(None, (str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")))
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": str(math.ceil(cores() / at_once)),
        "OMP_NUM_THREADS": "1",
        **os.environ,
        **cache_variables(caches),
        "PYTHONPATH": os.pathsep.join(paths),
    }


class _Process:
    """Its state goes from "compiling" through "ready" and "timing" to "ended", and a failure ends it at once."""

    def __init__(self, case: Case, settings: Settings, scratch: Path, at_once: int) -> None:
        self.case, self.state = case, "compiling"
        self.row: Row = {**dataclasses.asdict(case), "warm_caches": settings.caches is not None, "at_once": at_once}
        self._log = (settings.profiles or scratch) / f"{case}.log"
        self.connection, theirs = multiprocessing.Pipe()
        self.connection.send((case, settings.profiles and settings.profiles / f"{case}.txt"))
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *_WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=_environment(settings.caches or scratch / str(case), at_once),
            )

    def start_timing(self) -> None:
        self.state = "timing"
        # If it has died meanwhile, `listen` finds out.
        with contextlib.suppress(OSError):
            self.connection.send("your turn")

    def listen(self) -> None:
        # A child of its own may keep the connection open after it has died.
        has_died = self._process.poll() is not None
        try:
            while self.state != "ended" and self.connection.poll():
                self.state, figures = self.connection.recv()
                self.row |= figures
        except (EOFError, OSError):
            has_died = True
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout=5)
        if self.state == "ended":
            self.end()
        elif has_died:
            self.end(f"its process died with status {self._process.returncode}")

    def end(self, failure: str | None = None) -> None:
        self.kill()
        self.state = "ended"
        log = self._log.read_text(errors="replace")
        fallbacks = (line[:400] for line in log.splitlines() if any(sign in line for sign in _SIGNS_OF_FALLBACK))
        self.row["fallbacks"] = list(dict.fromkeys(fallbacks))
        if failure := failure or self.row.get("failure"):
            self.row |= {"failure": failure, "log_end": log[-_LOG_END_CHARACTERS:]}

    def kill(self) -> None:
        """Also after success: an orderly exit takes seconds, in which the next case could not be timed."""
        self._process.kill()
        self._process.wait()
        self.connection.close()


def _until_past(state: str, processes: Sequence[_Process], seconds: float, failure: str) -> Iterator[_Process]:
    """Each process as it leaves the state. Those that have not in time are ended."""
    deadline, waiting = time.monotonic() + seconds, list(processes)
    while waiting:
        multiprocessing.connection.wait([process.connection for process in waiting], timeout=0.5)
        for process in list(waiting):
            process.listen()
            if process.state == state and time.monotonic() > deadline:
                process.end(failure)
            if process.state != state:
                waiting.remove(process)
                yield process


def run_batch(cases: Sequence[Case], settings: Settings, on_compiled: Callable[[Case], None]) -> Iterator[Row]:
    """A row for each case, as soon as it is known. That of a case that failed has a "failure"."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        processes = []
        for case in cases:
            processes.append(_Process(case, settings, scratch, len(cases)))
            stack.callback(processes[-1].kill)
        too_slow = f"it had not compiled after {settings.limit_s:g} s"
        for process in _until_past("compiling", processes, settings.limit_s, too_slow):
            on_compiled(process.case)
            if process.state == "ended":
                yield process.row
        for process in [process for process in processes if process.state == "ready"]:
            process.start_timing()
            for timed in _until_past("timing", [process], _TIMING_LIMIT_SECONDS, "it hung while it was timed"):
                yield timed.row
