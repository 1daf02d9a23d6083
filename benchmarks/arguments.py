"""What the commands' arguments share."""

from __future__ import annotations

import argparse
from pathlib import Path


def output_file(given: str) -> Path:
    """A bad path is refused before the long run whose results it would lose."""
    path = Path(given)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder; name a file in it")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def output_folder(given: str) -> Path:
    """It is made if it is missing."""
    path = Path(given).absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be a folder: {error.strerror}") from None
    return path
