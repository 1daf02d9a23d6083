"""Which cases there are, and which of them compile side by side."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .definitions import MODELS
from .jobs import JOBS
from .ways import WAYS

WAY_GROUPS = ("quick", "all")


@dataclass(frozen=True)
class Case:
    model: str
    job: str
    form: str
    way: str

    def __str__(self) -> str:
        return f"{self.model}.{self.job}.{self.form}.{self.way}"

    @property
    def applies(self) -> bool:
        job, way = JOBS[self.job], WAYS[self.way]
        suits_model = job.for_decoders if MODELS[self.model].is_decoder else job.for_classifiers
        return suits_model and self.form in way.forms and (job.trains or way.backward == "fused")

    @property
    def is_quick(self) -> bool:
        """Eager, and both compilers in the one mode that is usual for the job."""
        way, usual_mode = WAYS[self.way], "reduce-overhead" if JOBS[self.job].decodes else "default"
        return way.compiler is None or (way.compiler != "jit" and way.mode == usual_mode)

    @property
    def gpu_gb(self) -> float:
        model, job = MODELS[self.model], JOBS[self.job]
        # A CUDA graph keeps its memory, and there is one for each size.
        graphs = 0 if WAYS[self.way].mode == "default" or job.decodes else job.sizes
        return (model.training_gb if job.trains else model.inference_gb) * (1 + graphs / 2)


def select(models: Sequence[str], jobs: Sequence[str], forms: Sequence[str], ways: Collection[str]) -> list[Case]:
    cases = dict.fromkeys(itertools.starmap(Case, itertools.product(models, jobs, forms, WAYS)))
    return [
        case
        for case in cases
        if case.applies and (case.way in ways or "all" in ways or ("quick" in ways and case.is_quick))
    ]


def in_batches(cases: Sequence[Case], at_once: int, gpu_gb: float) -> list[list[Case]]:
    """Each case joins the first batch that has room for it."""
    batches: list[list[Case]] = []
    for case in cases:
        for batch in batches:
            if len(batch) < at_once and sum(member.gpu_gb for member in (*batch, case)) <= gpu_gb:
                batch.append(case)
                break
        else:
            batches.append([case])
    return batches
