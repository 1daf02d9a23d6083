"""Small launches that do not depend on each other. In a CUDA graph they run at the same time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..upstream import capturing, fakes
from ..upstream.proxies import leaves


@dataclass(frozen=True)
class Job:
    run: Callable[..., object]
    # The positions of the arguments that it writes.
    written: Sequence[int] = ()


@dataclass(frozen=True)
class Overlap:
    """From each job's arguments to each job's result."""

    jobs: Sequence[Job]

    def __call__(self, *arguments: Sequence[object]) -> list[object]:
        calls = [functools.partial(job.run, *own) for job, own in zip(self.jobs, arguments)]
        if capturing.can_branch() and not self.could_race(arguments):
            return capturing.in_branches(calls)
        return [call() for call in calls]

    def could_race(self, arguments: Sequence[Sequence[object]]) -> bool:
        """By the real addresses, which a graph keeps. Nothing guards how Dynamo's inputs share memory."""
        touched = [[leaf for leaf in leaves([*own]) if isinstance(leaf, torch.Tensor)] for own in arguments]
        if not all(fakes.is_plain_tensor(tensor) for own in touched for tensor in own):
            return True
        return any(
            _share_memory(own[position], tensor)
            for number, (job, own) in enumerate(zip(self.jobs, arguments))
            for position in job.written
            for others in (*touched[:number], *touched[number + 1 :])
            for tensor in others
        )


def _share_memory(written: object, other: torch.Tensor) -> bool:
    assert isinstance(written, torch.Tensor)
    one, two = written.untyped_storage(), other.untyped_storage()
    return one.data_ptr() < two.data_ptr() + two.nbytes() and two.data_ptr() < one.data_ptr() + one.nbytes()
