"""Random programs of reductions, views and joins, each at several lengths, against eager.

THUNDER_EXT_PROGRAMS sets how many run in all, and THUNDER_EXT_SEED which.
"""

import os
import random

import pytest
import torch

from examples import model_ops
from tests.support import assert_like_eager, compiled, randn

COUNT = int(os.environ.get("THUNDER_EXT_PROGRAMS", "12"))
SEED = int(os.environ.get("THUNDER_EXT_SEED", "0"))
# A step is kept if it runs at these lengths. The first three are also a size of another dimension.
LENGTHS = (8, 4, 2, 5, 11)

STEPS = [
    *(
        "{a} + {b}",
        "{a} * {b}.tanh()",
        "{a}.sin()",
        "{a} * w",
        "{a} / {a}.shape[{d}]",
        "torch.where({a} > 0, {a}, {b})",
    ),
    *("{a}.sum({d}) / 4", "{a}.mean({d}, keepdim=True)", "{a} - {a}.mean({d}, keepdim=True)", "{a}.softmax({d})"),
    *("{a}.transpose({d}, {e})", "{a}.flatten({d})", "{a}.flatten(0, 1)", "{a}.unflatten(-1, (2, -1))"),
    *("{a}.unsqueeze({d})", "{a}.unsqueeze(1).expand(-1, 2, *[-1] * ({a}.ndim - 1))", "{a}.contiguous()"),
    *("{a}[..., :4]", "{a}[..., 1:]", "{a}[:, 1:]", "{a}[:, -1]", "{a}.chunk(2, -1)[1]", "{a}[:, ::2]"),
    *("torch.cat([{a}, {b}], {d})", "torch.cat([-{a}, {b}], -1)", "torch.stack([{a}, {b}], {d})"),
    *("pad({a}, (0, {a}.shape[-1]))", "pad({a}, (1, 2), value=0.5)", "pad({a}, (0, 0, 1, 0))"),
    *("ops.rms_norm({a}, w, 0.1, 0.0)", "ops.swiglu({a}, {a}.cos())", "{a} @ m", "layer_norm({a}, [8], w, None, 0.1)"),
]


def function_of(lines, returned):
    functional = torch.nn.functional
    namespace = {"torch": torch, "ops": model_ops, "pad": functional.pad, "layer_norm": functional.layer_norm}
    exec("\n    ".join(["def program(x, y, w, m):", *lines, f"return {', '.join(returned)},"]), namespace)
    return namespace["program"]


def arguments(length, trains):
    shapes = (2, length, 8), (length, 2, 8), (8,), (8, 8)
    x, y, w, m = (randn(*shape, grad=trains) for shape in shapes)
    return x, y.detach().transpose(0, 1), w, m.detach() / 3


def program(rng):
    lines, names = [], ["x", "y"]
    for _ in range(rng.randint(6, 16)):
        picks = {"a": rng.choice(names[-3:]), "b": rng.choice(names), "d": rng.randint(-1, 2), "e": rng.randint(0, 2)}
        line = f"v{len(lines)} = {rng.choice(STEPS).format(**picks)}"
        try:
            results = [function_of([*lines, line], [f"v{len(lines)}"])(*arguments(n, False))[0] for n in LENGTHS]
        except (RuntimeError, IndexError):
            continue
        # The norm's fake kernel does not broadcast.
        if all(0 < y.numel() < 4096 and 0 < y.ndim < 6 for y in results) and not is_broadcast(line, picks, lines):
            names.append(f"v{len(lines)}")
            lines.append(line)
    return lines, [names[-1], *rng.sample(names, 2)]


def is_broadcast(line, picks, lines):
    return "rms_norm" in line and function_of(lines, [picks["a"]])(*arguments(5, False))[0].shape[-1] != 8


@pytest.mark.nvfuser
@pytest.mark.parametrize("number", range(COUNT))
@pytest.mark.mostly_slow
def test_a_random_program_gives_eagers_results_at_each_length(number):
    rng = random.Random(f"{SEED} {number}")
    model_ops.register(rng.choice(["original", "fused"]))
    lines, returned = program(rng)
    print(*lines, returned, sep="\n")
    runner, trains = compiled(fn := function_of(lines, returned)), rng.random() < 0.6
    for length in rng.sample(LENGTHS, len(LENGTHS)):
        assert_like_eager(runner, fn, *arguments(length, trains))
