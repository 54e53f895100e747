"""Train several candidates within one time budget, drop the worse ones, and finish the best.

The same command resumes a sweep that was paused or killed.
"""

import argparse
import dataclasses
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from acctrain.cli import train
from acctrain.cli.recipes import load_recipe_class, make_recipe
from acctrain.cli.settings import CommandLine
from acctrain.config.settings import given
from acctrain.errors import PeerLost
from acctrain.launching.imports import importing_libraries
from acctrain.redaction import remember_secrets
from acctrain.sweep.candidates import Candidate, default_folder, fields_of, parse_candidates

parse_arguments = train.parse_arguments
_OWN_CANDIDATES = 4  # at most, without --try


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_arguments(parser)
    parser.usage = "%(prog)s [RECIPE] [--try NAME=A,B] [--time-budget TIME] [--recipe.FIELD VALUE] [--SETTING VALUE]"
    parser.add_argument(
        "--try",
        dest="tried",
        action="append",
        default=[],
        metavar="NAME=A,B",
        help="values for a setting or for recipe.FIELD; repeat it to try every combination (default: three rates, "
        "and a larger model if there is time)",
    )


def run(command: CommandLine) -> None:
    candidates = parse_candidates(command.options.tried)
    remember_secrets(candidates)
    _announce(command, candidates)
    # The system kills a process that takes too much memory. Each candidate may cost two restarts before it is dropped.
    restarts = train.restarts_of(command)
    if restarts or "max_restarts" not in given(command.config):
        restarts += 2 * (len(candidates) or _OWN_CANDIDATES)
    train.start(_sweep, command, restarts)


def _announce(command: CommandLine, candidates: list[Candidate]) -> None:
    """Check each candidate's fields and paths, as far as that needs no slow import, and say what happens next."""
    config = command.config
    default = default_folder(command.reference.replace("_", "-"))
    config = dataclasses.replace(config, output_dir=config.output_dir or default)
    first, *others = (
        dataclasses.replace(command, recipe_values=command.recipe_values | fields_of(candidate), config=config)
        for candidate in candidates or [{}]
    )
    for other in others:
        other.check_fields()
    first.announce("Sweeping")


def _sweep(command: CommandLine) -> None:
    with importing_libraries():
        from acctrain.sweep.job import SweepJob
        from acctrain.sweep.lineup import Lineup

        import_module("torch._dynamo")  # Any optimizer would import it later, and more slowly.

    def make(fields: Mapping[str, Any]) -> Any:
        return make_recipe(kind, command.recipe_values | dict(fields))

    try:
        kind = load_recipe_class(command.reference)
        tried = parse_candidates(command.options.tried)
        names_a_model = command.recipe_values.get("model", "auto") != "auto"
        SweepJob(Lineup(make, command.config, tried, names_a_model=names_a_model)).run()
    except Exception as error:
        if not (train.restarts_of(command) or isinstance(error, PeerLost)):
            error.lasting = True  # type: ignore[attr-defined]  # Only a lost process is restarted unasked.
        raise
