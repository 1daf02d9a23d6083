"""The text of Triton's IR as values."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..upstream import triton
from .refusal import Refused

_MOST_LINES = 20_000
_DTYPES = {
    "i1": torch.bool,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8E4M3FN": torch.float8_e4m3fn,
    "f8E5M2": torch.float8_e5m2,
}
_REGISTER = re.compile(r"%[\w.$#-]+")
_LABEL = re.compile(r"(\^\w+)(\([^)]*\))?")
_STATEMENT = re.compile(r'(?:(%[^=]*?) = )?"?([\w.]+)"?(.*)')
_TYPE = re.compile(r"(?:tensor<((?:\d+x)*)|(?<![\w<]))(!tt\.ptr<)?(i\d+|bf16|f\d+\w*)\b")
_ATTRIBUTES = re.compile(r'"[^"]*"|\{[^{}]*\}')
_LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"]|\([^()]*\))*\))*\)')


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    # For a pointer, that of what it points to.
    dtype: torch.dtype
    is_pointer: bool


@dataclass(frozen=True)
class Jump:
    label: str
    operands: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Instruction:
    # Without its dialect.
    name: str
    results: tuple[str, ...]
    text: str
    regions: tuple[Region, ...]
    # "file:line" in the user's kernel.
    line: str | None

    @functools.cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(_REGISTER.findall(self.text))

    @functools.cached_property
    def types(self) -> tuple[Type, ...]:
        """As printed: mostly the operands' first, and the result's last."""
        found = _TYPE.findall(_REGISTER.sub("", _ATTRIBUTES.sub("", self.text)))
        if unknown := [name for _, _, name in found if name not in _DTYPES]:
            raise Refused(f"uses the type {unknown[0]}", self.line)
        return tuple(
            Type(tuple(map(int, sizes.split("x")[:-1])), _DTYPES[name], bool(pointer)) for sizes, pointer, name in found
        )

    @property
    def keyword(self) -> str:
        """Its first word, such as a comparison's predicate or a constant's value."""
        return re.split(r"[\s,>]+", self.text.strip().removeprefix("dense<"))[0]

    @property
    def jumps(self) -> list[Jump]:
        return [Jump(label, tuple(_REGISTER.findall(given))) for label, given in _LABEL.findall(self.text)]

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?(array<[^>]*|[-\w]+)', self.text)
        return None if found is None else found[1]

    def number(self, name: str) -> int:
        return int(self.attribute(name) or "")


@dataclass(frozen=True)
class Block:
    label: str
    parameters: tuple[str, ...]
    instructions: tuple[Instruction, ...]


# It starts at its first block.
Region = tuple[Block, ...]


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Instruction:
    """The kernel's function. Its operands are its parameters."""
    lines = [line.strip() for line in text.splitlines()]
    locations = dict(line.split(" = ", 1) for line in lines if line.startswith("#loc"))
    body = [line for line in lines if line and not line.startswith("#")]
    if len(body) > _MOST_LINES:
        raise Refused("is too large to be read")
    (top,), _ = _Parser(iter(body), locations).region()
    functions = top.instructions[0].regions[0][0].instructions
    return next(function for function in functions if function.keyword == "public")


def instructions_in(holder: Instruction) -> Iterator[Instruction]:
    for region in holder.regions:
        for block in region:
            for instruction in block.instructions:
                yield instruction
                yield from instructions_in(instruction)


class _Parser:
    def __init__(self, lines: Iterator[str], locations: dict[str, str]) -> None:
        self._lines, self._locations = lines, locations

    def region(self) -> tuple[Region, str]:
        """Also the line that closes it."""
        heads: list[str] = []
        bodies: list[list[Instruction]] = []
        closing = ""
        for line in self._lines:
            if line.startswith("}"):
                closing = line
                break
            if line.startswith("^") or not heads:
                heads.append(_LOCATION.sub("", line).partition("//")[0] if line.startswith("^") else "")
                bodies.append([])
            if not line.startswith("^"):
                bodies[-1].append(self._instruction(line))
        labels = [re.split(r"[(:]", head)[0] for head in heads]
        blocks = map(Block, labels, (tuple(_REGISTER.findall(head)) for head in heads), map(tuple, bodies))
        return tuple(blocks), closing

    def _instruction(self, line: str) -> Instruction:
        whole, regions = line, []
        while line.endswith("{"):
            region, line = self.region()
            regions.append(region)
            whole += " " + line
        place = self._place(line.rpartition(" loc(")[2])
        if (statement := _STATEMENT.fullmatch(_LOCATION.sub("", whole))) is None:
            raise Refused("has a statement that cannot be read", place)
        defined, name, text = statement.groups()
        results: list[str] = []
        for register, _, count in (each.partition(":") for each in (defined.split(", ") if defined else ())):
            results += [f"{register}#{n}" for n in range(int(count))] if count else [register]
        return Instruction(name.split(".", 1)[-1], tuple(results), text, tuple(regions), place)

    def _place(self, location: str) -> str | None:
        """The innermost line that is not in Triton's own library."""
        for file, line, alias in re.findall(r'"([^"]*)":(\d+)|(#loc\d*)', location):
            if alias and (found := self._place(self._locations.get(alias, ""))) is not None:
                return found
            if file and not triton.is_tritons_own(file):
                return f"{file}:{line}"
        return None
