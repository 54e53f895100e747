"""`acctrain predict`: add a trained model's labels, entities, vectors or responses to a file."""

import argparse

from pydantic import TypeAdapter

from acctrain.bucket.folder import view_folder
from acctrain.cli.parser import add_overwrite
from acctrain.config.url import local_path
from acctrain.errors import UsageError

INPUT_ROLES = {
    "text": "the text to label or to continue",
    "pair": "the second text of a pair",
    "prompt": "the prompt to answer",
    "messages": "the conversation to answer",
    "context": "what the prompt is about",
    "system": "the system prompt",
    "history": "the turns before the prompt",
    "tools": "the tools' schemas",
    "tokens": "the lists of words to find entities in",
    "image": "the pictures, or their paths",
    "anchor": "the text to embed as a query",
    "positive": "the text to embed as a document",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder or URL, or its model/")
    parser.add_argument("file", metavar="FILE", help="the rows to predict, in any format that training reads")
    parser.add_argument(
        "-o",
        "--output",
        help="a .csv, .tsv, .jsonl, .xlsx or .parquet file, or .npy for vectors (default: CSV on standard output)",
    )
    for role, meaning in INPUT_ROLES.items():
        parser.add_argument(
            f"--{role}-column", metavar="COLUMN", help=f"{meaning}, by name, position from 1, path or template"
        )
    parser.add_argument("--encoding", help="the file's text encoding, such as cp1252, when it is not UTF-8")
    parser.add_argument(
        "--header", type=boolean, default=True, metavar="BOOL", help="whether the first row names the columns"
    )
    parser.add_argument(
        "--max-new-tokens", type=int, default=256, metavar="N", help="the longest response (default: 256)"
    )
    parser.add_argument(
        "--max-lost", type=float, metavar="SHARE", help="the share of rows that the model may be unable to spell"
    )
    add_overwrite(parser)


def boolean(text: str) -> bool:
    """Spelt as for the training flags. argparse quotes this function's name when it refuses a value."""
    return TypeAdapter(bool).validate_python(text)


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output, "--output") if args.output else None
    if not (folder := view_folder(args.run)).exists() or folder.path.is_file():
        raise UsageError(f"{args.run} is not a folder. Give the run folder first, then the file to predict.")
    if args.max_new_tokens < 1:
        raise UsageError(f"--max-new-tokens is {args.max_new_tokens}. Give 1 or more.")
    from acctrain.files.predicting import predict

    predict(
        folder.fetch_model(),
        args.file,
        output,
        shown=folder.shown,
        encoding=args.encoding,
        header=args.header,
        max_new_tokens=args.max_new_tokens,
        overwrite=args.overwrite,
        max_lost=args.max_lost,
        **{f"{role}_column": getattr(args, f"{role}_column") for role in INPUT_ROLES},
    )
