"""The model. It names no device and no kernel."""

import torch
from torch import nn
from torch.nn import functional


def plain_gates(gates, cell):
    """What the op computes, as eager PyTorch."""
    admit, emit, candidate = gates.chunk(3, -1)
    cell = cell + functional.elu(candidate) * admit.sigmoid()
    return cell.tanh() * emit.sigmoid(), cell


class LLTM(nn.Module):
    """An LSTM with no forget gate and an ELU candidate. It reads a sequence, and predicts one vector."""

    def __init__(self, gates, features, width):
        super().__init__()
        self.gates, self.width = gates, width
        self.project, self.predict = nn.Linear(width + features, 3 * width), nn.Linear(width, features)

    def forward(self, sequence):
        hidden = cell = torch.zeros(sequence.shape[1], self.width, dtype=sequence.dtype, device=sequence.device)
        for x in sequence.unbind():
            hidden, cell = self.gates(self.project(torch.cat([hidden, x], -1)), cell)
        return self.predict(hidden)
