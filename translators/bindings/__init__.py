"""Translations for other projects' ops. Nothing here imports those projects."""

from . import liger, quantized_decomposed, torchao, vllm

__all__ = ["BINDINGS"]

BINDINGS = (*quantized_decomposed.BINDINGS, *torchao.BINDINGS, *liger.BINDINGS, *vllm.BINDINGS)
