"""Add a trained model's labels, entities, embeddings, scores or texts to a file."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from acctrain.cli.models import MODEL_HELP, Model, as_file, find_model, open_folder
from acctrain.cli.parser import AtLeastOne, add_generation, add_overwrite, add_trust
from acctrain.config.url import local_path
from acctrain.files import check_source
from acctrain.folder.provenance import note_own_file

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
    "query": "the query to score passages for",
    "passage": "the passage, or the list of them",
    "source": "the text to translate or to summarise",
    "audio": "the recordings, or their paths",
}
_OPTIONS = ("encoding", "header", "max_new_tokens", "overwrite", "max_lost", "top_k", "temperature", "top_p", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=MODEL_HELP)
    parser.add_argument(
        "file", metavar="FILE", help="the rows to predict, in any format that training reads; - for standard input"
    )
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
        "--top-k",
        type=int,
        default=0,
        action=AtLeastOne,
        metavar="K",
        help="also list a classifier's K likeliest labels",
    )
    add_generation(parser, max_new_tokens=None)
    parser.add_argument(
        "--max-lost", type=float, metavar="SHARE", help="the share of rows that the model may be unable to spell"
    )
    add_overwrite(parser)
    add_trust(parser)


def parse_arguments(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse the command's words. Any flag --ROLE-column is taken, since a recipe may have roles of its own."""
    roles = {*INPUT_ROLES}
    for word in words:
        found = re.match(r"--(\w+)-column(=|$)", word)
        if found and found[1] not in roles:
            roles.add(found[1])
            parser.add_argument(f"--{found[1]}-column")
    return parser.parse_args(words)


def boolean(text: str) -> bool:
    """Parse a boolean as the training flags do. argparse quotes this function's name when it refuses a value."""
    return TypeAdapter(bool).validate_python(text)


def run(args: argparse.Namespace) -> None:
    output = local_path(args.output, "--output") if args.output else None
    options = {name: value for name, value in vars(args).items() if name in _OPTIONS or name.endswith("_column")}
    with as_file(args.file) as source:
        predict(args.run, source, output, trusted=args.trust_checkpoint, **options)


def predict(run: Path | str, source: str, output: Path | None, *, trusted: bool = False, **options: Any) -> None:
    """Have the model's recipe write `source` with its answers. `options` are named as the command's flags are."""
    folder = open_folder(run)
    check_source(source)
    model = find_model(folder, trusted=trusted)
    model.recipe.predict_file(make_request(model, source, output, options))
    if output is not None:
        note_own_file(output)


def make_request(model: Model, source: str, output: Path | None, options: Mapping[str, Any]) -> Any:
    """Return the `Request` for a file, in which each option ROLE_column names a role's column."""
    from acctrain.files import Request

    columns = {name: value for name, value in options.items() if name.endswith("_column")}
    given = {name.removesuffix("_column"): value for name, value in columns.items() if value is not None}
    others = {name: value for name, value in options.items() if name not in columns}
    return Request(model.folder, model.facts, source, output, given, **others)
