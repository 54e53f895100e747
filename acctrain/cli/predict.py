"""Add a trained model's labels, entities, embeddings or responses to a file."""

import argparse
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from acctrain.bucket.folder import view_folder
from acctrain.cli.parser import add_overwrite, add_trust
from acctrain.cli.recipes import BUILT_IN, load_recipe_class
from acctrain.cli.stored import refuse_untrusted_recipe
from acctrain.config.url import local_path
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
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
}
_OPTIONS = ("encoding", "header", "max_new_tokens", "overwrite", "max_lost")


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
    if args.max_new_tokens < 1:
        raise UsageError(f"--max-new-tokens is {args.max_new_tokens}. Give 1 or more.")
    output = local_path(args.output, "--output") if args.output else None
    options = {name: value for name, value in vars(args).items() if name in _OPTIONS or name.endswith("_column")}
    predict(args.run, args.file, output, trusted=args.trust_checkpoint, **options)


def predict(run: Path | str, source: str, output: Path | None, *, trusted: bool = False, **options: Any) -> None:
    """Have the run's recipe write `source` with its answers. `options` are named as the command's flags are."""
    folder = view_folder(run)
    if not folder.exists() or folder.path.is_file():
        raise UsageError(f"{run} is not a folder. Give the run folder first, then the file to predict.")
    from acctrain.files import Request

    model_dir = folder.fetch_model()
    task = Request.read_facts(model_dir)
    recipe = load_recipe_class(_recipe_of(folder, task.get("task"), trusted=trusted))
    named = {name.removesuffix("_column"): options.pop(name) for name in list(options) if name.endswith("_column")}
    given = {role: column for role, column in named.items() if column is not None}
    recipe.predict_file(Request(model_dir, task, source, output, given, **options))
    if output is not None:
        note_own_file(output)


def _recipe_of(folder: RunFolder, exported_by: str | None, *, trusted: bool) -> str:
    """Return the recipe that predicts: the built-in one that the export names, or else the run's own."""
    if exported_by in BUILT_IN:
        return exported_by
    settings = folder.read_config()
    if not settings or not folder.has_model():
        raise UsageError(
            f"{folder.shown} holds no model from a built-in recipe that reads files. Give a run folder or its "
            "model/. If the run was killed before it wrote one, use `acctrain export` first."
        )
    reference = settings["recipe"]["class"]
    if not trusted:
        refuse_untrusted_recipe(folder, reference)
    return reference
