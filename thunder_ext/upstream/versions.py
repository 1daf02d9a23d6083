"""The versions whose private names this layer was written against."""

import sys
from importlib import metadata

# Module, distribution, and the releases that work.
SUPPORTED = (
    ("torch", "torch", ("2.10", "2.11")),
    ("thunder", "lightning-thunder", ("0.2.7.dev20260201",)),
    ("nvfuser_direct", None, ("0.2.36",)),
)


def installed(module: str, distribution: str | None) -> str | None:
    """The version of what is imported, or else of what is installed."""
    loaded: object = sys.modules.get(module)
    if hasattr(loaded, "__version__"):
        return str(loaded.__version__)
    if module == "nvfuser_direct" and hasattr(loaded, "version"):
        return str(loaded.version())
    try:
        return metadata.version(distribution) if distribution else None
    except metadata.PackageNotFoundError:
        return None


def problem() -> str | None:
    """Say which package has an unsupported version and what to do, or return None."""
    for module, distribution, releases in SUPPORTED:
        version = installed(module, distribution)
        if version is not None and not f"{version.split('+')[0]}.".startswith(tuple(f"{r}." for r in releases)):
            return (
                f"{distribution or 'nvFuser'} {version} is an unsupported version: thunder_ext needs "
                f"{' or '.join(releases)}. Run `pip install .` in thunder_ext's checkout, which brings matching "
                "versions of torch, Thunder and nvFuser."
            )
    return None
