"""Try a recipe before queueing a job: what it reads, whether its loss is sound, and what time and memory it needs.

It leaves no run behind.
"""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from acctrain.cli.settings import add_recipe_arguments, read_command_line
from acctrain.config.units import format_duration
from acctrain.errors import UsageError, first_few
from acctrain.folder.atomic import to_json
from acctrain.folder.result import format_value
from acctrain.memory import format_bytes
from acctrain.monitor.console import show
from acctrain.redaction import without_secrets

TAKES_A_RECIPE = True

_MOST_SHOWN = 12
_SHOWN: dict[str, Callable[[Any], str]] = {
    "estimated_seconds": format_duration,
    "peak_memory": format_bytes,
    "memory_limit": format_bytes,
    "would_fit": lambda ways: "\n".join(f"{way} ({format_bytes(peak)})" for way, peak in ways.items()) or "nothing",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--processes", type=int, metavar="N", help="forecast the memory of each of N processes")
    parser.add_argument("--sharded", action="store_true", help="forecast it for processes that shard the model")
    parser.add_argument("--memory", type=_size, metavar="SIZE", help="what each process will have, such as 24GB")


def run(args: argparse.Namespace) -> None:
    command = read_command_line(args.parser, args.words)
    options = command.options
    if options.processes is not None and options.processes < 1:
        raise UsageError(f"--processes is {options.processes}. Give 1 or more.")
    if options.sharded and (options.processes or 1) < 2:
        raise UsageError("--sharded needs the number of shards. Add --processes, such as 2.")
    from acctrain.check.trial import try_out

    with redirect_stdout(sys.stderr):  # whatever the recipe prints must not spoil the JSON
        facts = try_out(*command.build(), processes=options.processes, sharded=options.sharded, memory=options.memory)
    if options.json:
        print(to_json(_with_safe_texts(facts), indent=2))
        return
    del facts["warnings"]  # they have been shown as they arose
    width = max(map(len, facts))
    for name, value in facts.items():
        if value is not None:
            text = _SHOWN.get(name, _show)(value)
            label = "estimated time" if name == "estimated_seconds" else name.replace("_", " ")
            show(f"{label:<{width}}  {text}".replace("\n", "\n" + " " * (width + 2)))


def _with_safe_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_safe_texts(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_safe_texts(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value  # JSON escapes control characters itself


def _size(text: str) -> float:
    if match := re.fullmatch(r"([1-9]\d*(?:\.\d+)?|0\.\d*[1-9]\d*)\s*([mgt])(i?)b?", text.strip().lower()):
        return float(match[1]) * (1024 if match[3] else 1000) ** (2 + "mgt".index(match[2]))
    raise argparse.ArgumentTypeError("write a size with its unit, such as 24GB, 80GiB or 900MB")


def _show(value: Any) -> str:
    if not isinstance(value, dict | list):
        return format_value(value)
    items = (
        [f"{key}: {_show(item)}" for key, item in value.items()] if isinstance(value, dict) else list(map(_show, value))
    )
    return first_few(items, _MOST_SHOWN) or "none"
