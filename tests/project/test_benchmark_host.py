"""The host benchmark's check of its decode step tells a wrong result from rounding."""

import pytest
import torch

from benchmarks import host, ops
from tests.support import randn


@pytest.mark.parametrize("seed", range(5))
def test_the_decode_check_passes_rounding_and_refuses_a_missing_rope(seed, monkeypatch):
    monkeypatch.setattr(host, "_randn", lambda *shape: randn(*shape, dtype=torch.bfloat16))
    model, (_, cos, sin) = host.Decoder(lambda op: op.formula, 32, False), host._decoder_inputs()
    without_rope = host.Decoder(lambda op: (lambda q, *_: q) if op is ops.rope else op.formula, 32, False)
    torch.manual_seed(seed)
    x = host._randn(host.TOKENS, host.HIDDEN)
    rounded = model(x, cos, sin)
    host._check([rounded], [model.float()(x.float(), cos.float(), sin.float())])
    with pytest.raises(ValueError, match="relative error"):
        host._check([without_rope(x, cos, sin)], [rounded])
