"""Try a recipe before queueing a job: what it reads, whether its loss is sound, and how long it would take.

It leaves no run behind.
"""

import argparse
import sys
from contextlib import redirect_stdout
from typing import Any

from acctrain.cli.settings import add_recipe_arguments, read_command_line
from acctrain.config.units import format_duration
from acctrain.folder.atomic import to_json
from acctrain.folder.result import format_value
from acctrain.monitor.console import printable

TAKES_A_RECIPE = True

_MOST_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    # So that a train command can be checked as it is.
    parser.add_argument("--processes", type=int, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    command = read_command_line(args.parser, args.words)
    from acctrain.job.trial import try_out

    with redirect_stdout(sys.stderr):  # whatever the recipe prints must not spoil the JSON
        facts = try_out(*command.build())
    if command.options.json:
        print(to_json(facts, indent=2))
        return
    del facts["warnings"]  # they have been shown as they arose
    width = max(map(len, facts))
    for name, value in facts.items():
        if value is not None:
            text = format_duration(value) if name == "estimated_seconds" else _show(value)
            label = "estimated time" if name == "estimated_seconds" else name.replace("_", " ")
            print(f"{label:<{width}}  {printable(text)}".replace("\n", "\n" + " " * (width + 2)))


def _show(value: Any) -> str:
    if not isinstance(value, dict | list):
        return format_value(value)
    items = (
        [f"{key}: {_show(item)}" for key, item in value.items()] if isinstance(value, dict) else list(map(_show, value))
    )
    more = [f"and {len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return ", ".join(items[:_MOST_SHOWN] + more) or "none"
