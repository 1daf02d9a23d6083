"""Other projects' ops, mapped onto the families."""

from thunder_ext import Binding

BINDINGS: list[Binding] = []
