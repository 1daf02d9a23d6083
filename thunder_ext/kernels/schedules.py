"""The knobs of nvFuser's schedulers: which values are worth trying, and which to use untried."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from ..ir.program import LARGE, Program, TensorInput
from ..ops.layout import Layout
from ..upstream import nvfuser
from ..upstream.nvfuser_types import Heuristics
from ..upstream.scheduling import parallel_type
from .keeping import kept_bytes

Knobs = Mapping[str, int]

WARP, MAX_THREADS, REGISTERS_PER_SM = 32, 1024, 65536
_THREADS_PER_SM, _VECTOR_BYTES = 2048, 16
_FEW_REGISTERS = REGISTERS_PER_SM // _THREADS_PER_SM
# At 255 the compiler takes what it likes.
_REGISTERS = (255, 32, 40, 48, 64)
_MAX_BATCHES = 8
# A longer row's float32 intermediates may not fit in a block's registers.
_LONGEST_KEPT = 8192
# With fewer elements a kernel is over before it has filled the GPU many times, and more work per thread is no gain.
_MANY_WAVES = 2**23
# An H100 holds this many threads at once.
_ONE_WAVE = 2**18
# So many bytes stay in its L2 cache. Beyond them a kernel waits for memory, however its blocks are cut.
_CACHED_BYTES = 40 * 2**20
# Half of what 32 bits can index, which leaves room for the threads beyond a tensor's end.
FEW_ELEMENTS = 2**30


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


class Schedule:
    """One scheduler's parameters for one program, as nvFuser chose them until `turn` changes them."""

    def __init__(self, program: Program, parameters: Heuristics) -> None:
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

    def _narrow_the_indices(self) -> None:
        """nvFuser indexes in 64 bits if a kernel writes a slice, whose strides it does not know."""
        graph, tensors = self.program.graph, [given for given in self.program.inputs if isinstance(given, TensorInput)]
        sizes = [*(Layout(x.spec.shape, x.strides).span for x in tensors), *(value.numel for value in graph.values())]
        if graph.writes and max(sizes) < FEW_ELEMENTS and not any(x.varying for x in tensors):
            self.parameters.cparams.index_type = nvfuser.lcdtype_to_nvdtype(torch.int32)


class Pointwise(Schedule):
    def choices(self) -> Mapping[str, Sequence[int]]:
        has_rows = self.parameters.break_point > 0
        return {
            "rows": (1, 2, 4) if has_rows else (1,),
            "unroll": (1, 2),
            "registers": (255, 40, 64),
        }

    def untried(self) -> Knobs | None:
        """With many inputs nvFuser narrows its loads, and then too few bytes are on their way."""
        p, widest = self.parameters, max((v.dtype.itemsize for v in self.program.in_full() if v.dtype), default=16)
        is_narrow = p.vectorization_factor * widest < 16 and p.unroll_factor_inner == p.unroll_factor_outer == 1
        applies = p.break_point > 0 and p.vectorization_factor > 1 and self.program.size >= _MANY_WAVES
        return {**self.start(), "rows": 2} if applies and is_narrow else None

    def turn(self, knobs: Knobs) -> None:
        self._narrow_the_indices()
        p = self.parameters
        p.unroll_factor_inner, p.unroll_factor_outer = knobs["unroll"], knobs["rows"]
        p.cparams.maxrregcount = knobs["registers"]


class Rows(Schedule):
    """A row stays in registers between its reductions. Each thread holds `batches` vectors of it."""

    def __init__(self, program: Program, parameters: Heuristics) -> None:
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
        projects = int(p.project_persistent_buffers)
        return {
            "batches": (p.batches_per_block_inner_reduction, *self._batches()),
            "hoist": (1, 0),
            "recompute": (0, projects) if self._length <= _LONGEST_KEPT else (projects,),
            "registers": _REGISTERS,
            "block": (128, 64, 256) if self._threads(p.batches_per_block_inner_reduction) < 128 else (128,),
        }

    def untried(self) -> Knobs | None:
        p = self.parameters
        if not self.choices() or not p.vectorize_inner_reduction:
            return None
        batches = p.batches_per_block_inner_reduction
        changes = self._more_threads(batches) if batches > 2 else self._fewer_threads(batches)
        changes = changes or self._in_half_vectors(batches) or self._in_one_wave(batches)
        changes = changes or self._two_to_a_block(batches) or self._in_slices(batches)
        return None if changes is None else {**self.start(), **changes}

    def _two_to_a_block(self, batches: int) -> Knobs | None:
        """With one short row each, blocks would end faster than the GPU starts them."""
        graph, count = self.program.graph, len(self.program.reductions())
        quantizes = count == 2 and graph.uses(["max"]) and graph.uses(["rsqrt"]) and not graph.uses(["exp", "exp2"])
        is_cached = self.program.size * self._bytes_per_element() <= _CACHED_BYTES
        gains = batches == 1 and 2 * WARP < self._threads(1) <= 4 * WARP and is_cached and (count == 1 or quantizes)
        return {"batches": 2, "recompute": int(self.parameters.project_persistent_buffers)} if gains else None

    def _in_slices(self, batches: int) -> Knobs | None:
        """A head's norm beside a rope is bound by its instructions, and has the registers to compute nothing twice."""
        if not self.program.graph.writes or batches != 1 or self._threads(1) != WARP // 4:
            return None
        # Two vectors of each half fit too, unless a gradient is read beside them.
        return {"batches": 2 if len(self.program.in_full()) <= 4 and self.program.size >= _MANY_WAVES else 1}

    def _in_half_vectors(self, batches: int) -> Knobs | None:
        """A softmax's short row goes to one warp, if it leaves no thread of that idle with narrower loads."""
        graph, vector = self.program.graph, self.parameters.unroll_factor_inner_reduction
        is_softmax = graph.uses(["max"]) and graph.uses(["exp", "exp2"]) and len(self.program.reductions()) == 2
        halves, rest = divmod(2 * self._length, vector * WARP)
        gains = is_softmax and (batches, vector) == (1, 8) and not rest and halves in (3, 5)
        return {"vector": vector // 2, "batches": halves, "block": 2 * WARP} if gains else None

    def _in_one_wave(self, batches: int) -> Knobs | None:
        """A norm of few rows mostly waits for its loads. With twice the threads, all are on their way at once."""
        most = _ONE_WAVE * self.parameters.unroll_factor_inner_reduction
        is_few = LARGE <= self.program.size <= most and len(self.program.reductions()) == 1
        fits = 8 * WARP <= self._threads(1) <= MAX_THREADS // 2 and self._needs_few_registers()
        return {"batches": 1, "registers": _FEW_REGISTERS} if batches == 2 and is_few and fits else None

    def _fewer_threads(self, batches: int) -> Knobs | None:
        """Each thread pays for each reduction. Where that outweighs moving its bytes, it is given more of them."""
        if WARP // 4 < self._threads(batches) < WARP:
            return {"batches": batches + 1}
        if 2 * len(self.program.reductions()) < self._bytes_per_element():
            return None
        # One warp reduces a row with no barrier.
        in_one_warp = _ceil(self._threads(1), WARP)
        if self.program.graph.uses(["max", "min"]):
            # Only under its own schedule does nvFuser use the cheap form of a softmax's maximum.
            gains = batches < in_one_warp <= 3 and self._threads(1) % WARP == 0
        elif self._threads(batches + 1) >= 2 * WARP:
            return {"batches": batches + 1}
        else:
            gains = batches < in_one_warp <= 4
        return {"batches": in_one_warp} if gains else None

    def _more_threads(self, batches: int) -> Knobs | None:
        """nvFuser aims to fill under half of a multiprocessor's threads, which then wait for their loads.

        All of them fit if each takes few registers, and that is enough where a batch keeps just one vector.
        """
        fewest = max(2, _ceil(self._threads(1), MAX_THREADS))
        if self._needs_few_registers() and fewest < batches and fewest <= 4 and self._threads(fewest) >= 4 * WARP:
            return {"batches": fewest, "registers": _FEW_REGISTERS}
        return None

    def _needs_few_registers(self) -> bool:
        graph = self.program.graph
        keeps_a_vector = kept_bytes(graph) * self.parameters.unroll_factor_inner_reduction == _VECTOR_BYTES
        rows = {*self.program.in_full(), *(value for value in graph.inputs if self._length in value.shape)}
        # More of those, or wider arithmetic, would not fit in the remaining registers.
        has_room = len(rows) <= 5 and all(value.dtype != torch.float64 for value in graph.values())
        return keeps_a_vector and has_room

    def _bytes_per_element(self) -> int:
        return sum(value.dtype.itemsize for value in self.program.in_full() if value.dtype)

    def _threads(self, batches: int) -> int:
        return _ceil(self._length, self.parameters.unroll_factor_inner_reduction * batches)

    def turn(self, knobs: Knobs) -> None:
        self._narrow_the_indices()
        p = self.parameters
        if "vector" in knobs:
            p.unroll_factor_inner_reduction = knobs["vector"]
        threads = self._threads(knobs["batches"])
        p.pad_inner_reduction_to_warp = threads > WARP // 2
        threads = _ceil(threads, WARP) * WARP if p.pad_inner_reduction_to_warp else threads
        if threads > MAX_THREADS:
            raise ValueError(f"a row would need {threads} threads")
        p.lparams.bdimy = rows = max(1, knobs["block"] // threads)
        p.multiple_reds_per_blk = rows > 1
        p.block_dim_iter_dom = parallel_type("block_y" if rows > 1 else "serial")
        p.grid_dim_iter_dom = parallel_type("grid_x")
        p.batches_per_block_inner_reduction = knobs["batches"]
        p.project_persistent_buffers = bool(knobs["recompute"])
        p.cparams.maxrregcount, p.cparams.enable_magic_zero = knobs["registers"], not knobs["hoist"]


class RowSums(Schedule):
    """Reductions along rows, in one pass."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        p = self.parameters
        if p.schedule_3d or p.cross_grid_inner_reduction or p.multiple_reds_per_blk:
            return {}
        return {"block": (256, 128, 512), "unroll": (2, 1, 4)}

    def turn(self, knobs: Knobs) -> None:
        p = self.parameters
        p.unroll_factor_top_of_vectorization, p.lparams.bdimx = knobs["unroll"], knobs["block"]


class ColumnSums(Schedule):
    """Reductions down columns, as for a bias gradient. A block is `width` threads wide."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        p = self.parameters
        if not p.multiple_reds_per_blk or p.split_grid_dim_iter_dom_outer:
            return {}
        return {
            "blocks_per_sm": (4, 8),
            "unroll": (1, 2),
            "width": (16, 8, 32),
            "registers": (128, 64) if len(self.program.reductions()) > 2 else (64,),
        }

    def untried(self) -> Knobs | None:
        """nvFuser unrolls as for a bare sum, and a kernel that also works out a gradient then spills its registers."""
        p, is_bare = self.parameters, len(self.program.in_full()) < 2
        if is_bare or not self.choices() or not p.vectorize_iter_dom:
            return None
        # The first knobs have blocks join their sums, which a short kernel does not make up for.
        is_long = p.cross_grid_inner_reduction or self.program.size >= _MANY_WAVES
        return self._in_whole_columns() or (self.start() if is_long else None)

    def _in_whole_columns(self) -> Knobs | None:
        """Where many columns are only summed, no block need wait for another. Each thread loads four rows at once."""
        graph, (columns, length) = self.program.graph, self._largest()
        only_sums = all(value.numel <= columns for value in (*graph.outputs, *(value for value, _ in graph.writes)))
        if not only_sums or length < 64 or columns < (2**13 if length <= 512 else 2**15):
            return None
        return {"blocks_per_sm": 0, "unroll": 4, "width": 32 if columns > 2**15 else 16, "registers": 255, "hoist": 1}

    def _largest(self) -> tuple[int, int]:
        return max(self.program.reductions(), key=lambda pair: pair[0] * pair[1])

    def turn(self, knobs: Knobs) -> None:
        self._narrow_the_indices()
        p, (columns, length) = self.parameters, self._largest()
        width = min(knobs["width"], _ceil(columns, p.unroll_factor_iter_dom))
        height, across = 256 // width, _ceil(columns, width * p.unroll_factor_iter_dom)
        down = max(1, min(_sm_count() * knobs["blocks_per_sm"] // across, length // (height * knobs["unroll"])))
        _launch(p, width, height, down)
        p.cross_block_inner_reduction, p.block_dim_inner_reduction = True, parallel_type("block_y")
        p.cross_grid_inner_reduction = p.split_grid_dim_inner_reduction = down > 1
        p.grid_dim_inner_reduction = parallel_type("grid_y" if down > 1 else "serial")
        p.unroll_factor_inner_reduction = knobs["unroll"]
        p.cparams.maxrregcount = knobs["registers"]
        if knobs.get("hoist"):
            p.cparams.enable_magic_zero = False


class RowsAndColumns(Schedule):
    """A norm's backward. All its blocks have to be on the GPU at once, which sets the registers."""

    def choices(self) -> Mapping[str, Sequence[int]]:
        # nvFuser works around a fault of its own for short rows, and those parameters stay as they are.
        return {"blocks_per_sm": (3, 2, 4), "block": (512, 256)} if self.parameters.static_bdimx else {}

    def turn(self, knobs: Knobs) -> None:
        p, threads = self.parameters, knobs["block"]
        vectors = p.batches_per_block_inner_reduction * p.lparams.bdimx * p.lparams.bdimy
        p.batches_per_block_inner_reduction = _ceil(vectors, threads)
        _launch(p, 8, threads // 8, _sm_count() * knobs["blocks_per_sm"])
        p.combined_split_grid_inner_dim = True
        p.cparams.maxrregcount = min(255, REGISTERS_PER_SM // (threads * knobs["blocks_per_sm"]) // 8 * 8)


def _launch(parameters: Heuristics, width: int, height: int, blocks_down: int) -> None:
    launch = parameters.lparams
    # nvFuser checks the block's size after each assignment.
    launch.bdimy = 1
    launch.bdimx, launch.bdimy, launch.gdimy = width, height, blocks_down


def _sm_count() -> int:
    return int(torch.cuda.get_device_properties().multi_processor_count)


# In nvFuser's own order of preference.
KINDS = ("reduction", "pointwise", "inner_persistent", "inner_outer_persistent")


def schedule_of(program: Program, kind: str, parameters: Heuristics) -> Schedule:
    if kind == "reduction":
        return (RowSums if parameters.fastest_dim else ColumnSums)(program, parameters)
    by_kind = {"pointwise": Pointwise, "inner_persistent": Rows, "inner_outer_persistent": RowsAndColumns}
    return by_kind[kind](program, parameters)
