"""The knobs of nvFuser's schedulers: which values are worth trying, and which to use untried."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..upstream.scheduling import parallel_type
from .program import Program

Knobs = Mapping[str, int]

WARP, MAX_THREADS, REGISTERS_PER_SM = 32, 1024, 65536
# At 255 the compiler takes what it likes.
_REGISTERS = (255, 32, 40, 48, 64, 80, 128)
_MAX_BATCHES = 16


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _widths(widest: int) -> list[int]:
    return [widest, widest // 2] if widest >= 4 else [widest]


class Schedule:
    """One scheduler's parameters for one program, as nvFuser chose them until `turn` changes them."""

    def __init__(self, program: Program, parameters: Any) -> None:
        self.program, self.parameters = program, parameters

    def choices(self) -> Mapping[str, Sequence[int]]:
        """Each knob's values, with the one to start from first. The knobs that matter most come first."""
        return {}

    def start(self) -> Knobs:
        return {name: values[0] for name, values in self.choices().items()}

    def untried(self) -> Knobs | None:
        """Knobs that are known to beat nvFuser's own choice on large tensors, or None."""
        return None

    def turn(self, knobs: Knobs) -> None:
        raise NotImplementedError


class Pointwise(Schedule):
    def choices(self) -> Mapping[str, Sequence[int]]:
        has_rows = self.parameters.break_point > 0
        return {
            "unroll": (1, 2),
            "rows": (1, 2) if has_rows else (1,),
            "vector": _widths(self.parameters.vectorization_factor),
            "registers": _REGISTERS[:5],
        }

    def turn(self, knobs: Knobs) -> None:
        p = self.parameters
        p.unroll_factor_inner, p.unroll_factor_outer = knobs["unroll"], knobs["rows"]
        p.vectorization_factor, p.cparams.maxrregcount = knobs["vector"], knobs["registers"]


class Rows(Schedule):
    """A row stays in registers between its reductions. Each thread holds `batches` vectors of it."""

    def __init__(self, program: Program, parameters: Any) -> None:
        super().__init__(program, parameters)
        self._length = max(length for _, length in program.reductions())

    def _batches(self) -> list[int]:
        vectors = _ceil(self._length, self.parameters.unroll_factor_inner_reduction)
        threads = [2**n for n in range(1, 11)]
        whole = [b for b in range(1, _MAX_BATCHES + 1) if vectors % (b * WARP) == 0 and vectors <= b * MAX_THREADS]
        return sorted({*whole, *(b for t in threads if (b := _ceil(vectors, t)) <= _MAX_BATCHES)})

    def choices(self) -> Mapping[str, Sequence[int]]:
        p = self.parameters
        if p.schedule_3d or p.cross_grid_inner_reduction:
            return {}
        return {
            "recompute": (int(p.project_persistent_buffers), 0),
            "batches": (p.batches_per_block_inner_reduction, *self._batches()),
            "registers": _REGISTERS,
            "block": (128, 32, 64, 256),
            "vector": _widths(p.unroll_factor_inner_reduction),
            "hoist": (0, 1),
        }

    def turn(self, knobs: Knobs) -> None:
        p = self.parameters
        threads = _ceil(self._length, knobs["vector"] * knobs["batches"])
        p.pad_inner_reduction_to_warp = threads > WARP // 2
        threads = _ceil(threads, WARP) * WARP if p.pad_inner_reduction_to_warp else threads
        if threads > MAX_THREADS:
            raise ValueError(f"a row would need {threads} threads")
        p.lparams.bdimy = rows = max(1, knobs["block"] // threads)
        p.multiple_reds_per_blk = rows > 1
        p.block_dim_iter_dom = parallel_type("block_y" if rows > 1 else "serial")
        p.grid_dim_iter_dom = parallel_type("grid_x")
        p.unroll_factor_inner_reduction, p.batches_per_block_inner_reduction = knobs["vector"], knobs["batches"]
        p.project_persistent_buffers = bool(knobs["recompute"])
        p.cparams.maxrregcount, p.cparams.enable_magic_zero = knobs["registers"], not knobs["hoist"]


class RowSums(Schedule):
    """Reductions along rows, in one pass."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        p = self.parameters
        if p.schedule_3d or p.cross_grid_inner_reduction or p.multiple_reds_per_blk:
            return {}
        return {"unroll": (2, 1, 4, 8), "block": (256, 64, 128, 512, 1024), "registers": _REGISTERS[:5]}

    def turn(self, knobs: Knobs) -> None:
        p = self.parameters
        p.unroll_factor_top_of_vectorization, p.lparams.bdimx = knobs["unroll"], knobs["block"]
        p.cparams.maxrregcount = knobs["registers"]


class ColumnSums(Schedule):
    """Reductions down columns, as for a bias gradient. A block is `width` threads wide."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        p = self.parameters
        if not p.multiple_reds_per_blk or p.split_grid_dim_iter_dom_outer:
            return {}
        return {
            "unroll": (2, 1, 4),
            "blocks_per_sm": (8, 2, 4, 16, 32),
            "width": (32, 8, 16, 64),
            "block": (256, 128, 512),
            "registers": (64, 40, 48, 80, 128),
            "vector": _widths(p.unroll_factor_iter_dom),
        }

    def turn(self, knobs: Knobs) -> None:
        p = self.parameters
        columns, length = max(self.program.reductions(), key=lambda pair: pair[0] * pair[1])
        width = min(knobs["width"], _ceil(columns, knobs["vector"]))
        height, across = knobs["block"] // width, _ceil(columns, width * knobs["vector"])
        down = max(1, min(_sm_count() * knobs["blocks_per_sm"] // across, length // (height * knobs["unroll"])))
        _launch(p, width, height, down)
        p.cross_block_inner_reduction, p.block_dim_inner_reduction = True, parallel_type("block_y")
        p.cross_grid_inner_reduction = p.split_grid_dim_inner_reduction = down > 1
        p.grid_dim_inner_reduction = parallel_type("grid_y" if down > 1 else "serial")
        p.unroll_factor_inner_reduction, p.unroll_factor_iter_dom = knobs["unroll"], knobs["vector"]
        p.cparams.maxrregcount = knobs["registers"]


class RowsAndColumns(Schedule):
    """A norm's backward. All its blocks have to be on the GPU at once, which sets the registers."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        # nvFuser works around a fault of its own for short rows, and those parameters stay as they are.
        return {"block": (256, 128, 512), "blocks_per_sm": (2, 1, 3, 4, 6)} if self.parameters.static_bdimx else {}

    def turn(self, knobs: Knobs) -> None:
        p, threads = self.parameters, knobs["block"]
        vectors = p.batches_per_block_inner_reduction * p.lparams.bdimx * p.lparams.bdimy
        p.batches_per_block_inner_reduction = _ceil(vectors, threads)
        _launch(p, 8, threads // 8, _sm_count() * knobs["blocks_per_sm"])
        p.combined_split_grid_inner_dim = True
        p.cparams.maxrregcount = min(255, REGISTERS_PER_SM // (threads * knobs["blocks_per_sm"]) // 8 * 8)


def _launch(parameters: Any, width: int, height: int, blocks_down: int) -> None:
    launch = parameters.lparams
    # nvFuser checks the block's size after each assignment.
    launch.bdimy = 1
    launch.bdimx, launch.bdimy, launch.gdimy = width, height, blocks_down


def _sm_count() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


# In nvFuser's own order of preference.
KINDS = ("reduction", "pointwise", "inner_persistent", "inner_outer_persistent")


def schedule_of(program: Program, kind: str, parameters: Any) -> Schedule:
    if kind == "reduction":
        return (RowSums if parameters.fastest_dim else ColumnSums)(program, parameters)
    by_kind = {"pointwise": Pointwise, "inner_persistent": Rows, "inner_outer_persistent": RowsAndColumns}
    return by_kind[kind](program, parameters)
