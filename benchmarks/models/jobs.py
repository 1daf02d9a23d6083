"""What a model is asked to do. Every way gets the same inputs, and is called alike."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Any]

SEQUENCES, TOKENS, IMAGES = 4, 1024, 64
VARYING_TOKENS = (1024, 768, 333, 896)
CACHE_TOKENS = 256


class Work(abc.ABC):
    """A job on one model. A runner is the model, or what a compiler made of it."""

    # How many steps one `run` takes.
    steps = 1

    def __init__(self, model: Any) -> None:
        self.model = model

    @abc.abstractmethod
    def run(self, runner: Any) -> None:
        """What is timed."""

    @abc.abstractmethod
    def results(self, runner: Any) -> list[Tensor]:
        """What is checked, on the CPU."""

    def expected(self) -> list[Tensor]:
        return self.results(self.model)

    def run_forward(self, runner: Any) -> None:
        """`run` without any backward."""
        self.run(runner)


def _forward(runner: Any, inputs: Inputs) -> Any:
    torch.compiler.cudagraph_mark_step_begin()
    return runner(**inputs)


def _kept(tensor: Tensor) -> Tensor:
    """A CUDA graph's next replay overwrites its results, and a copy on the GPU would count towards the peak."""
    return tensor.detach().to("cpu", copy=True)


class Training(Work):
    def __init__(self, model: Any, batches: Sequence[Inputs]) -> None:
        super().__init__(model.train())
        self.batches, self.steps = batches, len(batches)
        self.parameters = [*model.parameters()]
        self.checked: list[Tensor] = []

    def run(self, runner: Any) -> None:
        for batch in self.batches:
            _forward(runner, batch).loss.backward()
            self._drop_gradients()

    @torch.no_grad()
    def run_forward(self, runner: Any) -> None:
        for batch in self.batches:
            _forward(runner, batch)

    def results(self, runner: Any) -> list[Tensor]:
        return [result for batch in self.batches for result in self._loss_and_gradients(runner, [batch])]

    def expected(self) -> list[Tensor]:
        """In parts, since a whole batch takes more memory in eager than in most of the ways."""
        return [
            result for batch in self.batches for result in self._loss_and_gradients(self.model, _equal_parts(batch))
        ]

    def _loss_and_gradients(self, runner: Any, parts: Sequence[Inputs]) -> list[Tensor]:
        losses = []
        for part in parts:
            loss = _forward(runner, part).loss
            losses.append(_kept(loss).float())
            loss.backward()
        self.checked = self.checked or self._with_largest_gradients()
        gradients = [_kept(parameter.grad.div(len(parts))) for parameter in self.checked]  # type: ignore[union-attr]
        self._drop_gradients()
        return [torch.stack(losses).mean(), *gradients]

    def _with_largest_gradients(self) -> list[Tensor]:
        """A vector, and a matrix from each third of the model. Small gradients may be all rounding, as a key's bias."""
        matrices = [parameter for parameter in self.parameters if parameter.ndim == 2]
        third = -(-len(matrices) // 3)
        groups = [matrices[start : start + third] for start in range(0, len(matrices), third)]
        groups.append([parameter for parameter in self.parameters if parameter.ndim == 1])
        return [max(group, key=lambda parameter: float(parameter.grad.norm())) for group in groups]

    def _drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _equal_parts(batch: Inputs) -> list[Inputs]:
    return [
        {name: value.chunk(SEQUENCES)[part] if isinstance(value, Tensor) else value for name, value in batch.items()}
        for part in range(SEQUENCES)
    ]


class Inference(Work):
    def __init__(self, model: Any, inputs: Inputs) -> None:
        super().__init__(model.eval())
        self.inputs = inputs

    @torch.no_grad()
    def logits(self, runner: Any) -> Tensor:
        return _forward(runner, self.inputs).logits

    def run(self, runner: Any) -> None:
        self.logits(runner)

    def results(self, runner: Any) -> list[Tensor]:
        return [_kept(self.logits(runner))]


class Decoding(Inference):
    """The cache starts half full, and goes back there whenever it is full."""

    def __init__(self, model: Any, sequences: int, cache_tokens: int) -> None:
        import transformers

        self.cache: Any = transformers.StaticCache(model.config, max_cache_len=cache_tokens)
        self.prompt_tokens, self.cache_tokens = cache_tokens // 2, cache_tokens
        self.position = self.prompt_tokens
        super().__init__(model, {"input_ids": _tokens(model, sequences, 1), "past_key_values": self.cache})
        # Filled in eager, the cache marks its tensors as static, which CUDA graphs need.
        with torch.no_grad():
            model(input_ids=_tokens(model, sequences, self.prompt_tokens), past_key_values=self.cache, logits_to_keep=1)

    def logits(self, runner: Any) -> Tensor:
        if self.position == self.cache_tokens:
            self._rewind()
        self.position += 1
        return super().logits(runner)

    def results(self, runner: Any) -> list[Tensor]:
        """Two tokens' logits, and what they wrote to the cache."""
        self._rewind()
        for layer in self.cache.layers:
            layer.keys[:, :, self.prompt_tokens :] = layer.values[:, :, self.prompt_tokens :] = 0
        logits = [_kept(self.logits(runner)) for _ in range(2)]
        last = self.cache.layers[-1]
        return logits + [_kept(written[:, :, self.prompt_tokens :]) for written in (last.keys, last.values)]

    def _rewind(self) -> None:
        self.position = self.prompt_tokens
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(self.position)


def _tokens(model: Any, sequences: int, tokens: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (sequences, tokens), device=model.device)


def _shrunk(size: int, model: Any) -> int:
    return size if model.device.type == "cuda" else size // 128 + 3


def _labelled_text(model: Any, tokens: int) -> Inputs:
    ids = _tokens(model, SEQUENCES, _shrunk(tokens, model))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def _images(model: Any) -> Tensor:
    count, side = IMAGES if model.device.type == "cuda" else SEQUENCES, model.config.image_size
    return torch.randn(count, model.config.num_channels, side, side, device=model.device, dtype=model.dtype)


def _train(model: Any) -> Work:
    if model.main_input_name == "input_ids":
        return Training(model, [_labelled_text(model, TOKENS)])
    images = _images(model)
    labels = torch.randint(model.config.num_labels, images.shape[:1], device=model.device)
    return Training(model, [{"pixel_values": images, "labels": labels}])


def _train_varying(model: Any) -> Work:
    batches = [_labelled_text(model, tokens) for tokens in VARYING_TOKENS]
    # This saves every compiler the compilation for the first length alone.
    for batch in batches:
        torch._dynamo.maybe_mark_dynamic(batch["input_ids"], 1)
    return Training(model, batches)


def _prefill(model: Any) -> Work:
    """As `generate` begins: it makes a cache, and the last token's logits."""
    ids = _tokens(model, SEQUENCES, _shrunk(TOKENS, model))
    return Inference(model, {"input_ids": ids, "use_cache": True, "logits_to_keep": 1})


def _decode(sequences: int) -> Callable[[Any], Work]:
    return lambda model: Decoding(model, sequences, _shrunk(CACHE_TOKENS, model))


@dataclass(frozen=True)
class Job:
    prepare: Callable[[Any], Work]
    trains: bool = False
    decodes: bool = False
    for_decoders: bool = True
    for_classifiers: bool = False
    sizes: int = 1


JOBS = {
    "train": Job(_train, trains=True, for_classifiers=True),
    "train_varying": Job(_train_varying, trains=True, sizes=len(VARYING_TOKENS)),
    "prefill": Job(_prefill),
    "decode_1": Job(_decode(1), decodes=True),
    "decode_16": Job(_decode(16), decodes=True),
    "inference": Job(
        lambda model: Inference(model, {"pixel_values": _images(model)}), for_decoders=False, for_classifiers=True
    ),
}
