"""Draw one run, or several overlaid, on an HTML page that needs no network."""

import argparse
from pathlib import Path

from acctrain.monitor.report import write_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's folder")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="the page (default: report.html in the first run's folder)"
    )


def run(args: argparse.Namespace) -> None:
    output = args.output or args.runs[0] / "report.html"
    write_report(args.runs, output)
    print(output)
