"""Find the model that a command is given: a run's export, any model's folder, or a name on the Hub."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from acctrain.bucket.folder import view_folder
from acctrain.cli.recipes import BUILT_IN, load_recipe_class
from acctrain.cli.stored import refuse_untrusted_recipe
from acctrain.errors import UsageError
from acctrain.folder.layout import RunFolder
from acctrain.launching.imports import importing_libraries

MODEL_HELP = "a run's folder or URL, a model's folder, or a model's name on the Hugging Face Hub"

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Model(NamedTuple):
    """A model is a folder on this machine, with the recipe that can use it and what that needs to know."""

    folder: Path
    recipe: Any
    facts: dict[str, Any]
    source: RunFolder
    """A bucket's copy lasts as long as this does."""


def open_folder(place: Path | str, *, trusted: bool = False) -> RunFolder:
    """Open a run's or a model's folder. A name such as owner/model is the Hub's, unless there is a folder `owner`."""
    if HUB_NAME.fullmatch(str(place)) and not Path(place).parent.exists():
        from acctrain.hf.sources import download_model

        place = download_model(str(place))
    folder = view_folder(place, trusted=trusted)
    if not folder.exists() or folder.path.is_file():
        raise UsageError(
            f"{place} is not a folder. Give the run folder first, then the file. A model on the Hub is OWNER/NAME."
        )
    return folder


def find_model(folder: RunFolder, *, trusted: bool = False) -> Model:
    """Return a folder's model, with the recipe that its export names, or the run's own, or one that suits its kind."""
    with importing_libraries():
        from acctrain.files import Request

    model_dir = folder.fetch_model()
    facts = Request.read_facts(model_dir)
    if runtime := facts.get("format"):
        raise UsageError(f"{folder.shown} was exported as {runtime}, for other programs. Give its run's folder.")
    if facts.get("task") in BUILT_IN:
        return Model(model_dir, load_recipe_class(facts["task"]), facts, folder)
    if (settings := folder.read_config()) and folder.has_model():
        reference = settings["recipe"]["class"]
        if not trusted:
            refuse_untrusted_recipe(folder, reference)
        return Model(model_dir, load_recipe_class(reference), facts, folder)
    for recipe in map(load_recipe_class, BUILT_IN) if any(model_dir.glob("*config.json")) else ():
        if (found := recipe.facts_for(model_dir)) is not None:
            return Model(model_dir, recipe, Request.with_usual_facts(found), folder)
    raise UsageError(
        f"{folder.shown} holds no model for a built-in recipe that reads files. Give a run folder or a model's "
        "folder. If the run was killed before it wrote one, use `acctrain export` first."
    )


@contextmanager
def as_file(source: str) -> Iterator[str]:
    """Yield the name of a file to read. For "-", that holds standard input, since rows are read more than once."""
    if source != "-":
        yield source
        return
    data = sys.stdin.buffer.read()
    if not data.strip():
        raise UsageError("Standard input is empty. Pipe in a text on each line, a table, or JSON Lines.")
    with TemporaryDirectory(prefix="acctrain-") as folder:
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', data)
        file = Path(folder, "stdin.jsonl" if is_json else "stdin.txt")
        file.write_bytes(data)
        yield str(file)
