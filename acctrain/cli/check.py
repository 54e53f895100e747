"""Try a recipe before queueing a job: what it reads, whether its loss is sound, and what time and memory it needs.

It leaves no run behind.
"""

import argparse
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from acctrain.cli.settings import CommandLine, add_recipe_arguments, read_command_line
from acctrain.config.units import format_duration
from acctrain.errors import UsageError, first_few
from acctrain.folder.atomic import to_json
from acctrain.folder.result import format_value
from acctrain.memory import format_bytes
from acctrain.monitor.console import show
from acctrain.redaction import without_secrets

parse_arguments = read_command_line

_MAX_ITEMS_SHOWN = 12
_FORMATTERS: dict[str, Callable[[Any], str]] = {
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
    parser.add_argument("--memory", type=_parse_size, metavar="SIZE", help="what each process will have, such as 24GB")


def run(command: CommandLine) -> None:
    options = command.options
    if options.processes is not None and options.processes < 1:
        raise UsageError(f"--processes is {options.processes}. Give 1 or more.")
    if options.sharded and (options.processes or 1) < 2:
        raise UsageError("--sharded needs the number of shards. Add --processes, such as 2.")
    command.announce("Checking")
    from acctrain.check.trial import try_out

    with redirect_stdout(sys.stderr):  # Whatever the recipe prints must not spoil the JSON.
        facts = try_out(*command.build(), processes=options.processes, sharded=options.sharded, memory=options.memory)
    if options.json:
        print(to_json(_redact(facts), indent=2))
        return
    del facts["warnings"]  # They were shown as they arose.
    width = max(map(len, facts))
    for name, value in facts.items():
        if value is not None:
            text = _FORMATTERS.get(name, _format_fact)(value)
            label = "estimated time" if name == "estimated_seconds" else name.replace("_", " ")
            show(f"{label:<{width}}  {text}".replace("\n", "\n" + " " * (width + 2)))


def _redact(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value  # JSON escapes control characters itself.


def _parse_size(text: str) -> float:
    """Return the bytes in a positive size such as 24GB or 80GiB. The unit is required."""
    match = re.fullmatch(r"([1-9]\d*(?:\.\d+)?|0\.\d*[1-9]\d*)\s*([mgt])(i?)b?", text.strip().lower())
    if not match:
        raise argparse.ArgumentTypeError("write a size with its unit, such as 24GB, 80GiB or 900MB")
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return float(number) * base ** {"m": 2, "g": 3, "t": 4}[prefix]


def _format_fact(value: Any) -> str:
    if isinstance(value, dict):
        items = [f"{key}: {_format_fact(item)}" for key, item in value.items()]
    elif isinstance(value, list):
        items = [_format_fact(item) for item in value]
    else:
        return format_value(value)
    return first_few(items, _MAX_ITEMS_SHOWN) or "none"
