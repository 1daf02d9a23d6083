"""A recording as one flat Python function. A training step makes hundreds of launches, and has to outrun the GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch

from ..upstream import driver
from .relaunching import Form, Place, Recording, Run


def replay_of(recording: Recording, functions: Sequence[int], count: int, device: torch.device) -> Run:
    """For `count` arguments. Each buffer lives from the first launch that takes it to the last."""
    source = _Source(recording, count, device.index)
    text = "\n    ".join(["def replay(args):", *source.lines(functions)])
    exec(compile(text, "<thunder_ext launches>", "exec"), source.constants)
    return source.constants["replay"]  # type: ignore[return-value]


class _Source:
    """It has only integers and names of its own making, since a recording may come from a file."""

    def __init__(self, recording: Recording, count: int, device: int) -> None:
        self._recording, self._count, self._device = recording, count, device
        self.constants: dict[str, object] = {
            "current_device": driver.current_device,
            "current_stream": driver.current_stream,
            "on_device": torch.cuda.device,
            "zeros": driver.zeros,
        }

    def lines(self, functions: Sequence[int]) -> Iterator[str]:
        recording, count, device = self._recording, self._count, self._device
        yield f"if current_device() != {device:d}:"
        yield f"    with on_device({device:d}): return replay(args)"
        yield f"[{', '.join(f'v{n}' for n in range(count))}] = args"
        yield f"stream = current_stream({device:d})"
        used = [{source for source, _ in filter(None, places) if source >= count} for places in recording.places]
        kept = {source for (source, _), _ in recording.outputs}
        for index, (launch, function) in enumerate(zip(recording.launches, functions)):
            for source in sorted(used[index].difference(*used[:index])):
                yield f"v{source:d} = {self._new_buffer(source - count)}"
            yield from self._launch(driver.Launcher(launch, function), recording.places[index])
            for source in used[index].difference(kept, *used[index + 1 :]):
                yield f"del v{source:d}"
        yield f"return [{', '.join(self._output(place, form) for place, form in recording.outputs)}]"

    def _name(self, constant: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = constant
        return name

    def _new_buffer(self, number: int) -> str:
        form = self._recording.buffers[number]
        if number == 0:
            return f"zeros({form.size:d}, stream)"
        given = tuple(form.shape), tuple(form.strides), getattr(torch, form.dtype)
        return f"{self._name(functools.partial(driver.empty_strided, *given))}()"

    def _launch(self, launcher: driver.Launcher, places: Sequence[Place | None]) -> Iterator[str]:
        words = self._name(launcher.words)
        yield f"with {self._name(launcher.lock)}:"
        for word, place in zip(launcher.places, places):
            if place is not None:
                source, offset = place
                yield f"    {words}[{word:d}] = v{source:d}.data_ptr()" + (f" + {offset:d}" if offset else "")
        yield f"    {self._name(launcher.stream)}.value = stream"
        yield f"    if {self._name(launcher.start)}(): {self._name(launcher.start_again)}()"

    def _output(self, place: Place, form: Form | None) -> str:
        source, offset = place
        if form is None:
            return f"v{source:d}"
        shape, strides = self._name(tuple(form.shape)), self._name(tuple(form.strides))
        start = offset // getattr(torch, form.dtype).itemsize
        return f"v{source:d}.as_strided({shape}, {strides}, v{source:d}.storage_offset() + {start:d})"
