"""List the training rows of a classifier that are likely mislabelled. The run's recipe and data must still be there."""

import argparse

from acctrain.bucket.folder import existing_folder
from acctrain.cli.parser import add_overwrite, add_trust
from acctrain.cli.stored import load_run, parse_with_fields
from acctrain.config.url import local_path
from acctrain.errors import UsageError
from acctrain.folder.provenance import may_replace_file, note_own_file
from acctrain.monitor.console import say

parse_arguments = parse_with_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the run's folder or URL")
    parser.add_argument(
        "-o", "--output", help="a .csv, .tsv, .jsonl, .xlsx or .parquet file (default: standard output)"
    )
    add_overwrite(parser)
    add_trust(parser)


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output, "--output") if args.output else None
    if output and not (args.overwrite or may_replace_file(output)):
        raise UsageError(f"{output} exists, and acctrain did not write it. Give another --output, or add --overwrite.")
    folder = existing_folder(args.run, trusted=args.trust_checkpoint)
    say(f"Loading {folder.shown} and its training data.")
    state, _ = load_run(folder, args)

    from acctrain.files import write_table

    rows = state.recipe.audit()
    write_table(output, list(rows[0]) if rows else ["where"], (list(row.values()) for row in rows))
    if output:
        note_own_file(output)
    say(f"{len(rows):,} of the {len(state.data.train):,} training rows are likely mislabelled.")
