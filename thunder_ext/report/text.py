"""A report in a terminal. Users' text goes into `Text` only, so that it is never taken for markup."""

from __future__ import annotations

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from . import wording
from .folding import Fold, Folded, Twins, common_module, joined, rows
from .model import Account, OpReport, RegionReport

# With more ops than this left after folding, the text is brief.
_ROOMY = 24
_MORE = "to_text(full=True) and to_html() have each op's source line, each weight, and more on each region."


def plain(renderable: RenderableType, width: int) -> str:
    file = io.StringIO()
    Console(file=file, width=width, height=25, color_system=None, force_jupyter=False).print(renderable)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def renderable(account: Account, *, full: bool) -> Group:
    return Group(*_Writer(account, full).sections())


def _text(words: str, style: str = "") -> Text:
    # A control character in a name or a reason would be a command to the terminal.
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], words), style, overflow="fold")


def _indented(words: str | Text, depth: int, style: str = "") -> Padding:
    return Padding(_text(words, style) if isinstance(words, str) else words, (0, 0, 0, depth), expand=False)


def _table(*headers: str) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2), header_style="bold", pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def _relative(module: str, around: str) -> str:
    return module.removeprefix(around) if f"{module}.".startswith(f"{around}.") else module


class _Writer:
    def __init__(self, account: Account, full: bool) -> None:
        self._account, self._folded, self._full = account, Folded(account, fold=not full), full
        self._regions = wording.region_names(account)
        self._trains = any(op.backward for op in account.ops)
        self._is_brief = not full and len(list(rows(self._folded.items))) > _ROOMY
        self._limit: int | None = None
        if not full:
            self._limit = 1 if self._is_brief else 2

    def sections(self) -> Iterator[RenderableType]:
        account = self._account
        yield _text(wording.headline(account), "bold")
        yield from self._calls()
        if account.inputs:
            yield from ("", self._inputs())
        if account.ops:
            headers = ("ops", "", "module") if self._is_brief else ("ops", "module", "source")
            directions = ("forward", "backward") if self._trains else ("forward",)
            table = _table(*headers, *directions)
            (self._add_runs if self._is_brief else self._add_ops)(table, self._folded.items, 1, "")
            yield from ("", table)
        if account.added:
            yield _indented(f"Thunder added {wording.added(account)}", 2, "dim")
        for title, groups in (("forward", self._folded.regions), ("backward", self._folded.backward_regions)):
            if groups and self._is_brief:
                yield from ("", self._region_table(f"{title} regions", groups))
            elif groups:
                yield from ("", _text(f"{title} regions", "bold"))
                yield from (line for group in groups for line in self._region(group))
        notes = [*wording.remarks(account)]
        if self._is_brief:
            notes.append(_MORE)
        if notes:
            yield ""
        yield from (_text(note, "dim") for note in notes)

    def _calls(self) -> Iterator[RenderableType]:
        for group in self._folded.calls:
            call, module = group[0], joined(call.module for call in group)
            line = _text(f"{call.full_name}{wording.times(group)}  ")
            line.append(_text(wording.outcome(group), "green" if call.fused else "bold red"))
            # The table of ops has the source line of such a call.
            is_one_line = self._is_brief and call.fused
            details = []
            if call.source is not None and not is_one_line:
                details.append(f"at {call.source} in {module}" if module else f"at {call.source}")
            if call.backward is not None:
                details.append(f"backward: {wording.backward_of(call)}")
            if is_one_line:
                line.append(_text("".join(f", {detail}" for detail in details)))
                details = []
            yield _indented(line, 2)
            yield from (_indented(detail, 6, "dim") for detail in details)
            if call.derived is not None and not self._is_brief:
                yield _indented("derived from its Triton kernels:", 6, "dim")
                yield from (_indented(line, 8, "dim") for line in call.derived.splitlines())
            if call.remedy is not None:
                yield _indented(f"remedy: {call.remedy}", 6, "yellow")

    def _inputs(self) -> Table:
        table = _table("inputs", "kind", "type", "goes to")
        held = [given for given in self._account.inputs if given.used and given.kind in ("parameter", "buffer")]
        for group in self._folded.inputs:
            given = group[0]
            if self._is_brief and given in held:
                continue
            cells = given.kind, given.type, wording.fate(given, self._account, self._limit)
            style = "yellow" if given.used is False else ""
            table.add_row(_indented(wording.input_name(group), 2, style), *(_text(cell, style) for cell in cells))
        if self._is_brief and held:
            table.add_row(_indented(f"{wording.counted(len(held), 'weight')} in use", 2))
        return table

    def _add_runs(self, table: Table, items: Sequence[Twins | Fold], depth: int, around: str) -> None:
        """Neighbours that went to the same place share a row."""

        def place(item: Twins | Fold) -> str | Fold:
            return item if isinstance(item, Fold) else wording.places(item, "forward", self._regions)

        for key, run in itertools.groupby(items, place):
            if isinstance(key, Fold):
                cells = "the first is shown", key.label
                table.add_row(_indented(f"×{key.count}", 2 * depth, "cyan"), *(_text(cell, "cyan") for cell in cells))
                self._add_runs(table, key.items, depth + 1, key.label)
                continue
            columns = [twins for twins in run if not isinstance(twins, Fold)]
            ops = [twins[0] for twins in columns]
            numbers = f"#{ops[0].id}-{ops[-1].id}" if len(ops) > 1 else f"#{ops[0].id}"
            counts = Counter(op.name.rpartition("::")[2] for op in ops)
            names = " ".join(name if count == 1 else f"{name}×{count}" for name, count in counts.items())
            backward = dict.fromkeys(place for op in ops for place in op.backward)
            row: list[RenderableType] = [
                _indented(numbers, 2 * depth),
                _text(names),
                _text(_relative(common_module(columns), around)),
                _text(key, self._style(ops[0])),
            ]
            if self._trains:
                row.append(_text(", ".join(backward)))
            table.add_row(*row)

    def _style(self, op: OpReport) -> str:
        if op.removed:
            return "yellow"
        return "green" if op.forward and self._regions.issuperset(op.forward) else ""

    def _add_ops(self, table: Table, items: Sequence[Twins | Fold], depth: int, around: str) -> None:
        """Neighbours from one source line that went to the same places share a row."""

        def cells(item: Twins | Fold) -> tuple[str, ...] | Fold:
            if isinstance(item, Fold):
                return item
            module = _relative(joined(op.module for op in item), around)
            source = item[0].source or "" if self._full else wording.short_source(item[0].source)
            directions = ("forward", "backward")[: 1 + self._trains]
            return module, source, *(wording.places(item, direction, self._regions) for direction in directions)

        for key, run in itertools.groupby(items, cells):
            if isinstance(key, Fold):
                table.add_row(_indented(f"×{key.count}, the first shown", 2 * depth, "cyan"), _text(key.label, "cyan"))
                self._add_ops(table, key.items, depth + 1, key.label)
                continue
            ops = [op for twins in run if not isinstance(twins, Fold) for op in twins[:1]]
            for part in [[op] for op in ops] if self._full else [ops]:
                style = self._style(part[0])
                name = _indented(" ".join(op.label for op in part), 2 * depth)
                table.add_row(name, _text(key[0]), _text(key[1], "dim"), _text(key[2], style), *map(_text, key[3:]))

    def _region(self, group: Sequence[RegionReport]) -> Iterator[RenderableType]:
        region = group[0]
        line = _text(f"{region.name}{wording.times(group)}", "green")
        yield _indented(line.append(_text(f": {wording.listed(region.ops, None if self._full else 12)}", "default")), 2)
        for title, values in (("takes", region.inputs), ("gives", region.outputs)):
            names = [f"{value.name} {value.type}" if self._full else value.name for value in values]
            yield _indented(f"{title} {wording.listed(names, None if self._full else 8) or 'nothing'}", 6)
        yield _indented("; ".join(wording.facts(region)), 6)

    def _region_table(self, title: str, groups: Sequence[Sequence[RegionReport]]) -> Table:
        table = _table(title, "in", "out", "")
        for group in groups:
            region = group[0]
            cells = str(len(region.inputs)), str(len(region.outputs)), "; ".join(wording.facts(region))
            table.add_row(_indented(f"{region.name}{wording.times(group)}", 2, "green"), *map(_text, cells))
        return table
