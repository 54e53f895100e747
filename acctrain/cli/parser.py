"""This module holds the argument parser and the flags that several commands share."""

import argparse
from typing import Any, NoReturn

from acctrain.errors import UsageError


class Parser(argparse.ArgumentParser):
    """A parser raises `UsageError` for a bad command line, where argparse would exit."""

    def __init__(self, prog: str, **options: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag that starts the same way.
        super().__init__(prog, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-checkpoint",
        action="store_true",
        help="run the code that a copied run folder, or one at a URL, names or holds: its recipe and its pickles",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="also replace files that acctrain did not write")
