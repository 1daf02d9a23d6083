"""A report as one HTML page."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from . import drawing, folding, wording
from .model import Account
from .template import PAGE

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _template() -> jinja2.Template:
    import jinja2

    # Everything that is filled in is escaped, and nothing in the template is marked safe.
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(PAGE)


def render(account: Account) -> str:
    folded = folding.Folded(account)
    drawings = [drawing.draw(account, folded, direction) for direction in ("forward", "backward")]
    regions = [*account.regions, *account.backward_regions]
    counts = [region.kernel_count for region in regions if region.kernel_count is not None]
    return str(
        _template().render(
            report=account,
            folded=folded,
            drawings=[picture for picture in drawings if picture.nodes],
            colours=drawing.colours(account),
            region_names=wording.region_names(account),
            trains=any(op.backward for op in account.ops),
            saved=sum(region.bytes_saved for region in regions),
            kernels=sum(counts) if counts else None,
            drawing=drawing,
            folding=folding,
            wording=wording,
        )
    )
