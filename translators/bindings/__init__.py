"""Translations for other projects' ops. Nothing here imports those projects.

Every binding declines float64, and those that work on rows or blocks may decline empty tensors.
"""

from . import liger, quantized_decomposed, torchao, vllm

__all__ = ["BINDINGS"]

BINDINGS = (*quantized_decomposed.BINDINGS, *torchao.BINDINGS, *liger.BINDINGS, *vllm.BINDINGS)
