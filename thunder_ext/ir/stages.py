"""Terms as one stage of a definition."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ..ops.layout import Layout
from ..upstream import nvfuser
from ..upstream.proxies import TensorSpec
from . import converting, terms
from .definition import Body, Stage
from .graph import MATRIX_PRODUCTS, RANDOM, Graph, Recorder, add_write
from .passes.unrolling import Unrolled
from .program import Input, Program, TensorInput, define_inputs
from .terms import Argument, Term


def can_rearrange(graph: Graph) -> bool:
    is_plain = all(0 < value.numel < math.inf and (value.node or value in graph.inputs) for value in graph.values())
    return is_plain and not graph.uses(RANDOM | MATRIX_PRODUCTS)


def specs_of(body: Body, part: Sequence[Term]) -> list[TensorSpec]:
    return [TensorSpec(term.shape, term.dtype, body.device) for term in part if term.dtype]


def known_after(body: Body, program: Program, parts: Sequence[Sequence[Term]]) -> list[Input]:
    specs = (spec for part in parts for spec in specs_of(body, part))
    return [*program.inputs, *(TensorInput(spec, Layout.contiguous(spec.shape).strides, False) for spec in specs)]


def stage_of(
    outputs: Sequence[Unrolled],
    specs: Sequence[TensorSpec],
    known: Sequence[Input],
    writes: Sequence[tuple[Term, Argument]] = (),
) -> Stage:
    """`specs` are of the outputs that are written in slices, and `writes` pair a value with the input that gets it."""
    returned = [output for output in outputs if not isinstance(output, tuple)]
    written = [piece for output in outputs if isinstance(output, tuple) for piece in output[1]]
    ends = [*returned, *written, *(term for write in writes for term in write)]
    leaves = [term for term in terms.in_order(ends) if isinstance(term, Argument)]
    inputs: list[Input] = []
    picks: list[tuple[int, Layout | None]] = []
    for leaf in leaves:
        whole = given = known[leaf.position]
        if isinstance(whole, TensorInput):
            given = TensorInput(dataclasses.replace(whole.spec, shape=leaf.shape), leaf.layout.strides, whole.on_host)
        inputs.append(given)
        picks.append((leaf.position, None if given == whole else leaf.layout))
    assembled = {}
    for position, (output, spec) in enumerate(zip(outputs, specs)):
        if isinstance(output, tuple):
            (dim, pieces), strides = output, Layout.contiguous(spec.shape).strides
            assembled[position] = spec, [Layout(p.shape, strides, i * strides[dim]) for i, p in enumerate(pieces)]
            inputs += [TensorInput(dataclasses.replace(spec, shape=p.shape), strides, False, dim) for p in pieces]
    with nvfuser.defining() as fd:
        recorder = Recorder(fd)
        defined = define_inputs(fd, recorder, inputs)
        results = converting.emit(ends, fd, dict(zip(leaves, defined)))
        for result in results[: len(returned)]:
            fd.add_output(fd.ops.set(result) if result in defined else result)
        for result, destination in zip(results[len(returned) :], defined[len(leaves) :]):
            add_write(fd, result, destination)
        pairs = results[len(returned) + len(written) :]
        for result, destination in zip(pairs[::2], pairs[1::2]):
            add_write(fd, result, destination)
    return Stage(Program(fd, recorder.graph, inputs), picks, assembled)
