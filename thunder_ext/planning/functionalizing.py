"""Rewriting a trace so that it has no write that Thunder's passes could get wrong. `writes` has the two treatments."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..upstream import proxies, steps, traces
from ..upstream.passes import Executor
from ..upstream.proxies import Proxy, TensorProxy, TensorSpec
from ..upstream.steps import BoundSymbol, Opaque
from ..upstream.traces import ltorch, prims
from .call import Call, call_of, pack
from .flow import Flow, Rerouted
from .memory import Memory
from .stores import store
from .writes import Storage, is_same_elements, is_tracked, widest_equal


class Rewriter:
    """Use it inside `traces.recording(trace, rewriter.lines)`."""

    def __init__(self, memory: Memory, storages: dict[int, Storage], flow: Flow, nvfuser: Executor) -> None:
        self.lines: list[BoundSymbol] = []
        self._memory, self._storages, self._flow, self._nvfuser = memory, storages, flow, nvfuser
        self._followed = 0
        self._makers: dict[str, BoundSymbol] = {}
        # The proxy that now holds each tensor's value, where that is not the tensor itself.
        self._current: dict[str, Proxy] = {}
        # Views of a renamed storage that have to be taken again before they are read.
        self._stale: set[str] = set()
        self._settled: set[str] = set()
        # Values due to be written to real memory. They wait while their readers can share a kernel with them.
        self._pending: dict[str, tuple[Proxy, TensorProxy]] = {}
        # The line that last wrote each storage. A store is made late, and belongs to that one.
        self._writers: dict[int, BoundSymbol] = {}

    def add(self, line: BoundSymbol) -> None:
        traces.locate(line)
        if traces.is_input(line):
            self.lines.append(line)
            for tensor in filter(self._is_real, traces.tensor_outputs(line)):
                proxies.mark_written(tensor)
        elif traces.is_return(line):
            self._return(line)
        elif traces.is_copy(line):
            self._copy(line)
        elif (call := call_of(line)) is not None and call.invocation.mutated:
            self._mutating_call(line, call)
        else:
            self._pure(line)
        self._makers.update((proxy.name, line) for proxy in line.flat_proxy_outs)

    def _storage(self, tensor: Proxy) -> Storage | None:
        return self._storages.get(self._memory[tensor].storage)

    def _is_real(self, tensor: Proxy) -> bool:
        storage = self._storage(tensor)
        return storage is not None and storage.real

    def _needs_gradient(self, tensor: Proxy) -> bool:
        for line in self.lines[self._followed :]:
            self._flow.follow(line)
        self._followed = len(self.lines)
        return self._flow.needs(tensor)

    def _read(self, tensor: Proxy) -> Proxy:
        if tensor.name in self._pending:
            return self._pending[tensor.name][0]
        if tensor.name in self._stale:
            place = self._memory[tensor]
            assert place.parent is not None
            self._current[tensor.name] = self._view_again(tensor, self._read(place.parent))
            self._stale.remove(tensor.name)
        storage = self._storage(tensor)
        if storage and not storage.real and tensor.name not in self._current and _among(tensor, storage.inputs):
            # The input is overwritten on return, so the backward has to save a copy.
            self._current[tensor.name] = Rerouted(tensor, torch.clone).emit(tensor, tensor)
        return self._current.get(tensor.name, tensor)

    def _reading(self, line: BoundSymbol, *, fusible: bool) -> BoundSymbol:
        return traces.swap_inputs(line, self._values(traces.tensor_inputs(line), fusible=fusible))

    def _values(self, inputs: Sequence[Proxy], *, fusible: bool) -> dict[str, Proxy]:
        """By name, for the next line to read. Writes are done first unless it can share their kernel."""
        waiting = {self._memory[destination].storage for _, destination in self._pending.values()}
        if not fusible or any(self._memory[t].storage in waiting and t.name not in self._pending for t in inputs):
            self._flush()
        return {tensor.name: self._read(tensor) for tensor in inputs}

    def _flush(self) -> None:
        pending, self._pending = self._pending, {}
        for value, destination in pending.values():
            self._store(value, destination, self._in_memory(destination))

    def _store(self, value: Proxy, tensor: TensorProxy, destination: Proxy) -> None:
        self.lines.append(traces.located_at(self._writers[self._memory[tensor].storage], store(value, destination)))

    def _in_memory(self, tensor: TensorProxy) -> Proxy:
        """A real tensor, laid out as in eager. A fused kernel picks its outputs' layouts by itself."""
        place, storage = self._memory[tensor], self._storage(tensor)
        assert storage is not None
        if place.parent is None and place.known and tensor.name not in self._settled and not storage.inputs:
            self._settled.add(tensor.name)
            self._current[tensor.name] = Opaque("eager_layout", place.layout.impose, tensor, barrier=True).emit(tensor)
            proxies.mark_written(self._current[tensor.name])
        return self._current.get(tensor.name, tensor)

    def _pure(self, line: BoundSymbol) -> None:
        real_outputs = [tensor for tensor in traces.tensor_outputs(line) if self._is_real(tensor)]
        parents = [parent for tensor in real_outputs if (parent := self._memory[tensor].parent) is not None]
        if parents:
            self._flush()
            for parent in parents:
                self._in_memory(parent)
        # As `y` in `x.expand_as(y)`.
        only_views = len(parents) == len(traces.tensor_outputs(line))
        shapes = [tensor for tensor in traces.tensor_inputs(line) if only_views and not _among(tensor, parents)]
        touches_real = bool(real_outputs) or any(map(self._is_real, traces.tensor_inputs(line)))
        line = self._reading(line, fusible=not parents and self._nvfuser is not None and self._nvfuser.can_fuse(line))
        if (call := call_of(line)) is not None:
            if parents:
                call.barrier, call.layouts = True, [None] * len(call.layouts)
        elif parents:
            # An opaque step's results would get a gradient from each of its arguments.
            tracked = filter(self._needs_gradient, map(self._read, shapes))
            line = traces.swap_inputs(line, {tensor.name: traces.detached(tensor) for tensor in tracked})
            given, outputs = traces.unique(line.flat_proxy_args), line.flat_proxy_outs
            step = Opaque(f"eager_{line.sym.name}", traces.unfused([line], given, outputs), outputs, barrier=True)
            line = step.bind(*given, output=outputs)
        self.lines.append(line)
        for tensor in real_outputs:
            proxies.mark_written(tensor)
        if touches_real:
            constant = not any(map(self._needs_gradient, traces.tensor_outputs(line)))
            for tensor in traces.tensor_outputs(line):
                proxies.set_recomputed(tensor, False)
                if constant:
                    # Or Thunder's autodiff takes the line apart, which can turn a copy into a view.
                    proxies.mark_detached(tensor)

    def _copy(self, line: BoundSymbol) -> None:
        source, destination = line.args
        maker = self._makers[source.name]
        if self._is_real(destination) and maker.sym is ltorch.setitem and self._sets_item(maker, destination):
            return
        if self._is_real(destination) and (self._is_real(source) or self._nvfuser is None):
            self._flush()
            self.lines.append(store(self._read(source), self._in_memory(destination)))
            return
        value = self._values([source], fusible=True)[source.name]
        if not is_tracked(line, destination, self._memory) and self._needs_gradient(value):
            value = traces.detached(value)
        if not self._is_real(destination):
            # The destination must not become another name for the source.
            value = ltorch.clone(value)
            storage = self._storage(destination)
            is_updated = _among(destination, traces.tensor_inputs(maker)) and self._needs_gradient(value)
            if storage and storage.differentiated and not is_updated and is_tracked(line, destination, self._memory):
                value = self._overwriting(self._read(destination), value)
        self._write(line, destination, value)

    def _overwriting(self, old: Proxy, value: Proxy) -> Proxy:
        """In eager a tensor keeps its history through `copy_` or `zero_`, and that gets zeros, not None."""
        if not self._needs_gradient(old):
            return value
        return ltorch.where(ltorch.full_like(old, False, dtype=torch.bool), old, value)

    def _sets_item(self, maker: BoundSymbol, destination: TensorProxy) -> bool:
        """`x[key] = value` writes only that part. Thunder has it as a changed copy of all of x, which is now dead."""
        if maker.args[0].name != destination.name or self.lines[-1].output is not maker.output:
            return False
        self.lines.pop()
        self._followed = min(self._followed, len(self.lines))
        self._flush()
        self._in_memory(destination)
        line = self._reading(maker, fusible=False)
        given, token = traces.unique(line.flat_proxy_args), proxies.opaque_value()

        def run(*values: object) -> None:
            target, key, value = traces.with_values(line.args, dict(zip((p.name for p in given), values)))
            target[key] = value

        self.lines.append(
            steps.mark_effect(Opaque("eager_setitem", run, token, barrier=True).bind(*given, output=token))
        )
        return True

    def _mutating_call(self, line: BoundSymbol, call: Call) -> None:
        originals = call.tensor_arguments(line.args)
        outputs = call.output_proxies(line.output)
        mutated, names = call.invocation.mutated, [tensor.name for tensor in originals]
        call.first_same = [*map(names.index, names)]
        call.renewed = [number for number in mutated if call.fuses or not self._is_real(originals[number])]
        unread = [n for n in mutated if call.lowered is not None and not call.lowered.reads(n)]
        unread = [n for n in unread if not ((storage := self._storage(originals[n])) and storage.differentiated)]
        if len(call.renewed) < len(mutated):
            call.barrier = True
            self._flush()
            for number in set(mutated) - set(call.renewed):
                self._in_memory(originals[number])
        if not call.fuses:
            call.layouts = [None if self._is_real(t) else x for t, x in zip(originals, call.layouts)] + [
                *call.layouts[len(originals) :]
            ]
        args = call.with_tensors(line.args, [None if n in unread else tensor for n, tensor in enumerate(originals)])
        new_values = [call.invocation.inputs[number].proxy() for number in call.renewed]
        made = pack([*new_values, *outputs]) if new_values else line.output
        self.lines.append(self._reading(line.from_bsym(args=args, output=made), fusible=call.fuses))
        for tensor in filter(self._is_real, proxies.tensors(outputs)):
            proxies.mark_written(tensor)
        for number, value in zip(call.renewed, new_values):
            if not is_tracked(line, originals[number], self._memory):
                proxies.mark_detached(value)
            self._write(line, originals[number], value)

    def _write(self, line: BoundSymbol, destination: TensorProxy, value: Proxy) -> None:
        storage = self._storage(destination)
        assert storage is not None
        self._writers[self._memory[destination].storage] = line
        if storage.real:
            rivals = [
                d for _, d in self._pending.values() if d.name != destination.name and self._storage(d) is storage
            ]
            if any(self._memory[rival].may_overlap(self._memory[destination]) for rival in rivals):
                self._flush()
            self._pending[destination.name] = value, destination
            if self._needs_gradient(destination):
                # Later readers take the destination itself, since no gradient gets to it through the value.
                self._flush()
            return
        top = widest_equal(destination, self._memory)
        value = _reshaped(value, top)
        if (storage.observed or storage.inputs) and self._memory[top].parent is not None:
            top, value = self._scatter(top, value)
        if storage.differentiated and not is_tracked(line, destination, self._memory):
            old = self._read(top)
            value = Rerouted(value).emit(value, old) if self._needs_gradient(old) else value
        self._current[top.name] = value
        self._stale.discard(top.name)
        self._stale.update(
            member.name
            for member in storage.members
            if member.name in self._makers and _among(top, list(self._memory.ancestors(member))[1:])
        )

    def _scatter(self, view: TensorProxy, value: Proxy) -> tuple[TensorProxy, Proxy]:
        """The storage's first tensor, and its new value once `view` holds `value`."""
        *views, root = self._memory.ancestors(view)
        spec = TensorSpec.of(root)
        positions = _reshaped(ltorch.arange(math.prod(spec.shape), device=root.device), root)
        for step in reversed(views):
            same = is_same_elements(step, self._memory)
            positions = _reshaped(positions, step) if same else self._view_again(step, positions)
        whole, positions, value = (
            ltorch.reshape(t, (math.prod(TensorSpec.of(t).shape),)) for t in (self._read(root), positions, value)
        )
        return root, _reshaped(prims.copy_with_setitem(whole, positions, value), root)

    def _view_again(self, view: TensorProxy, parent: Proxy) -> Proxy:
        place = self._memory[view]
        assert place.line is not None and place.parent is not None
        if is_same_elements(view, self._memory):
            result = _reshaped(parent, view)
        else:
            line = traces.swap_inputs(place.line, {place.parent.name: parent})
            position = [tensor.name for tensor in traces.tensor_outputs(line)].index(view.name)
            result = proxies.tensors(line.sym(*line.args, **line.kwargs))[position]
        return traces.detached(result) if proxies.is_detached(view) or traces.stops_gradient(place.line) else result

    def _return(self, line: BoundSymbol) -> None:
        self._flush()
        values = {tensor.name: self._read(tensor) for tensor in proxies.tensors(traces.returned(line))}
        for tensor in proxies.tensors(traces.returned(line)):
            # The caller may hand it to a kernel that needs the layout which the program chose for it.
            place, storage = self._memory[tensor], self._storage(tensor)
            if (
                storage
                and not storage.real
                and place.known
                and place.layout.is_dense
                and not place.layout.is_contiguous
            ):
                values[tensor.name] = Rerouted(tensor, place.layout.impose).emit(*[values[tensor.name]] * 2)
        for storage in self._storages.values():
            if storage.inputs and not storage.real:
                proxies.mark_written(storage.inputs[0])
                self._store(self._read(storage.inputs[0]), storage.inputs[0], storage.inputs[0])
        self.lines.append(traces.returning(line, values))


def _among(tensor: Proxy, others: Sequence[Proxy]) -> bool:
    return any(other.name == tensor.name for other in others)


def _reshaped(value: Proxy, like: Proxy) -> Proxy:
    shape = TensorSpec.of(like).shape
    return value if TensorSpec.of(value).shape == shape else ltorch.reshape(value, shape)
