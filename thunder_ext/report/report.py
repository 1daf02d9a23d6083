"""A report, and the forms it comes in."""

from __future__ import annotations

import dataclasses
import html
from typing import TYPE_CHECKING, Any

from . import page, text
from .model import Account

# Raised whenever a key of `to_dict` is removed or changes its meaning.
FORMAT = 1

if TYPE_CHECKING:
    from rich.console import RenderableType


class Report(Account):
    """What `explain` returns. Print it, read its fields, or show it in a notebook. `rich.print` adds colour.

    The fields are explained in `thunder_ext.report.model`.
    """

    def to_text(self, *, full: bool = False, width: int = 120) -> str:
        """Plain text. With `full`, no layer is folded and no list is cut short."""
        if width < 40:
            raise ValueError(f"A report does not fit in {width} columns. Pass a width of 40 or more.")
        return text.plain(text.renderable(self, full=full), width)

    def to_dict(self) -> dict[str, Any]:
        """Every field, with nothing folded, in the types that JSON has.

        Its "format" is 1, and rises only when a key goes or changes its meaning.
        """
        return {"format": FORMAT, **_plain(self)}

    def to_html(self) -> str:
        """One page with no script, which loads nothing."""
        return page.render(self)

    def __str__(self) -> str:
        return self.to_text()

    __repr__ = __str__

    def __rich__(self) -> RenderableType:
        return text.renderable(self, full=False)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 720px; border: 0; resize: vertical"
        return f'<iframe sandbox title="Fusion report" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'


def _plain(value: object) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        names += [name for name in ("definition", "kernel_count") if hasattr(type(value), name)]
        return {name: _plain(getattr(value, name)) for name in names}
    return [*map(_plain, value)] if isinstance(value, (list, tuple)) else value
