"""Draw one run, or several overlaid, on an HTML page that needs no network."""

import argparse
from pathlib import Path

from acctrain.cli.parser import add_overwrite
from acctrain.config.url import Url, local_path, locate
from acctrain.monitor.console import show
from acctrain.monitor.report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run's folder or URL")
    parser.add_argument(
        "--output", metavar="FILE", help="the page (default: report.html in the first run's folder, or here for a URL)"
    )
    add_overwrite(parser)


def run(args: argparse.Namespace) -> None:
    first = locate(args.runs[0])
    default = Path(f"{first.name}-report.html") if isinstance(first, Url) else first / "report.html"
    output = local_path(args.output or default, "--output")
    write_report(args.runs, output, overwrite=args.overwrite)
    show(output)
