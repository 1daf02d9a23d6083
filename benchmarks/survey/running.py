"""A case's trials in a process of their own, since nvFuser can take minutes and cannot be interrupted."""

from __future__ import annotations

import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from . import liger, others
from .cases import Inputs
from .census import kernels_of
from .counting import Row

PROJECTS = {"liger": liger.PROJECT, "attorch": others.ATTORCH, "flash-attention": others.FLASH_ATTENTION}


@dataclass(frozen=True)
class Job:
    project: str
    case: str
    dtypes: Sequence[str]
    tokens: int
    width: int


def work(job: Job, first: int, scheduler: Connection) -> None:
    """It says what a trial is about, then how that went, and at last None."""
    from .trials import trials

    project = PROJECTS[job.project]
    case, kernels = project.cases[job.case], kernels_of(project.package, project.files)
    found = (
        (about | {"dtype": dtype}, trial)
        for dtype in job.dtypes
        for about, trial in trials(project.package, case, Inputs(job.tokens, job.width, getattr(torch, dtype)), kernels)
    )
    for about, trial in itertools.islice(found, first, None):
        scheduler.send(about)
        scheduler.send(trial())
    scheduler.send(None)


def _next(worker: Connection, seconds: float) -> Row | None:
    try:
        return worker.recv() if worker.poll(seconds) else {"fused": [], "failure": f"it took over {seconds:g} s"}
    except EOFError:
        return {"fused": [], "failure": "its process died"}


def rows_of(job: Job, seconds: float) -> Iterator[Row]:
    """One for each trial. After one that fails, a new process makes the others."""
    done = 0
    while True:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=work, args=(job, done, theirs))
        process.start()
        theirs.close()
        try:
            while (about := _next(ours, 10 * seconds)) is not None and "failure" not in about:
                yield (row := vars(job) | about | (_next(ours, seconds) or {}))
                done += 1
                if "failure" in row:
                    break
            else:
                if about is not None:
                    yield from (vars(job) | {"dtype": x, "way": "eager", "launched": []} | about for x in job.dtypes)
                return
        finally:
            process.kill()
