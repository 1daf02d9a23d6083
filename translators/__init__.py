"""Ready translators: `register(my_op, translators.rms_norm)`."""

from .activations import bias_gelu, geglu, gelu, gelu_tanh, packed_geglu, packed_swiglu, swiglu
from .family import Family
from .formula import Expr, cat, formula, iota, where
from .linear import linear_gelu, linear_relu
from .lltm import lltm_gates
from .norms import adaptive_layer_norm, add_rms_norm, gemma_rms_norm, layer_norm, rms_norm
from .quantization import (
    dequantize,
    quantize,
    quantize_per_channel,
    quantize_per_group,
    quantize_per_tensor,
    quantize_per_token,
)
from .rope import cached_rope, rope
from .softmax import cross_entropy, softmax

__all__ = [
    "Expr",
    "Family",
    "adaptive_layer_norm",
    "add_rms_norm",
    "bias_gelu",
    "cached_rope",
    "cat",
    "cross_entropy",
    "dequantize",
    "formula",
    "geglu",
    "gelu",
    "gelu_tanh",
    "gemma_rms_norm",
    "iota",
    "layer_norm",
    "linear_gelu",
    "linear_relu",
    "lltm_gates",
    "packed_geglu",
    "packed_swiglu",
    "quantize",
    "quantize_per_channel",
    "quantize_per_group",
    "quantize_per_tensor",
    "quantize_per_token",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
    "where",
]
