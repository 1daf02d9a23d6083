"""Ready translators: `register(my_op, translators.rms_norm)`."""

from typing import TYPE_CHECKING

from .activations import bias_gelu as bias_gelu
from .activations import geglu as geglu
from .activations import gelu as gelu
from .activations import gelu_tanh as gelu_tanh
from .activations import packed_geglu as packed_geglu
from .activations import packed_swiglu as packed_swiglu
from .activations import swiglu as swiglu
from .family import Family as Family
from .formula import Expr as Expr
from .formula import cat as cat
from .formula import formula as formula
from .formula import iota as iota
from .formula import where as where
from .linear import linear_gelu as linear_gelu
from .linear import linear_relu as linear_relu
from .lltm import lltm_gates as lltm_gates
from .norms import adaptive_layer_norm as adaptive_layer_norm
from .norms import add_rms_norm as add_rms_norm
from .norms import gemma_rms_norm as gemma_rms_norm
from .norms import layer_norm as layer_norm
from .norms import rms_norm as rms_norm
from .quantization import dequantize as dequantize
from .quantization import quantize as quantize
from .quantization import quantize_per_channel as quantize_per_channel
from .quantization import quantize_per_group as quantize_per_group
from .quantization import quantize_per_tensor as quantize_per_tensor
from .quantization import quantize_per_token as quantize_per_token
from .rope import cached_rope as cached_rope
from .rope import rope as rope
from .softmax import cross_entropy as cross_entropy
from .softmax import softmax as softmax

# Each family above is exported. Type checkers cannot follow this list, and go by the `as`.
if not TYPE_CHECKING:
    __all__ = ["Expr", "Family", "cat", "formula", "iota", "where"]
    __all__ += [name for name, value in globals().items() if isinstance(value, Family)]
