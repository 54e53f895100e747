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


def add_generation(parser: argparse.ArgumentParser, *, max_new_tokens: int | None) -> None:
    group = parser.add_argument_group("for language models")
    group.add_argument(
        "--max-new-tokens",
        type=int,
        default=max_new_tokens,
        action=AtLeastOne,
        metavar="N",
        help=f"the longest response (default: {max_new_tokens or '256, or for an encoder-decoder its own limit'})",
    )
    group.add_argument("--temperature", type=float, default=0.0, metavar="T", help="sample at this (default: greedy)")
    group.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample within this much probability")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="the seed of the samples (default: 0)")


class AtLeastOne(argparse.Action):
    """This action stores a number, and refuses one below 1."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if value < 1:
            raise UsageError(f"{flag} is {value}. Give 1 or more.")
        setattr(namespace, self.dest, value)
