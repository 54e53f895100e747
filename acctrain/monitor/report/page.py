"""This module fills in the report's template. Jinja escapes every value, so users' text stays text."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from acctrain.config.units import format_duration
from acctrain.errors import UsageError
from acctrain.folder.atomic import write_text
from acctrain.folder.result import format_value
from acctrain.monitor.report.charts import make_charts
from acctrain.monitor.report.runs import read_runs


def write_report(runs: Sequence[Path | str], output: Path, *, overwrite: bool = False) -> None:
    """Write the page for these run folders, whether they are running, paused, finished or dead."""
    loaded = read_runs(runs)
    if not overwrite and _is_another_file(output):
        raise UsageError(f"{output} is not a report of acctrain's. Give --output another name, or add --overwrite.")
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: files("acctrain.monitor.report").joinpath(name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(value=_show, duration=format_duration, keys=_all_keys, side_by_side=_side_by_side)
    environment.filters.update(jpeg=_jpeg)
    page = environment.get_template("page.html").render(runs=loaded, charts=make_charts(loaded))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, page.encode(errors="replace").decode())  # JSON can hold half of a character
    except OSError as error:
        raise UsageError(f"Cannot write the report to {output}: {error.strerror}.") from None


def _is_another_file(path: Path) -> bool:
    """Return whether `path` is a file that holds something other than a report."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1 << 20)
        return bool(start) and b"<small>acctrain report</small>" not in start
    return False


def _show(value: Any) -> str:
    return "" if value is None else format_value(value)


def _jpeg(value: Any) -> str | None:
    """Return the picture in a cell `{"jpeg": BASE64}`, or None for any other value.

    No text can pass for such a cell, and the page gets only base64 that was encoded here.
    """
    if isinstance(value, dict) and value.keys() == {"jpeg"}:
        with suppress(ValueError, TypeError):
            data = b64decode(value["jpeg"], validate=True)
            if data.startswith(b"\xff\xd8\xff"):
                return b64encode(data).decode()
    return None


def _all_keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _side_by_side(mappings: Iterable[Mapping[str, Any]]) -> list[tuple[str, list[Any], bool]]:
    """Return each key with its value in every run, and whether they differ. Those that differ come first."""
    columns = list(mappings)
    rows = []
    for key in _all_keys(columns):
        values = [column.get(key) for column in columns]
        if any(value is not None for value in values):
            differs = any(value != values[0] for value in values)
            rows.append((key, values, differs))
    return sorted(rows, key=lambda row: not row[2])
