"""This module measures a folder's growth, to tell a slow write from one that hangs."""

import os
from contextlib import suppress
from pathlib import Path


def bytes_in(folder: Path) -> int:
    """Return a number that grows as the folder is written: its files' sizes plus their allocated blocks.

    Blocks count too, because a writer may give its file the full length at once.
    """
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # it may just have been renamed
                status = os.stat(os.path.join(parent, name))
                total += status.st_size + status.st_blocks
    return total
