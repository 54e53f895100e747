"""How recipes are named in commands and in `config.yaml`."""

import dataclasses
import enum
import glob
import os
import re
import sys
from pathlib import Path
from typing import Any

from acctrain.config.settings import TrainConfig, plain
from acctrain.config.url import Url, locate

BUILT_IN = {
    "digits": "acctrain.recipes.digits:Digits",
    "text-classification": "acctrain.recipes.text_classification:TextClassification",
    "causal-lm": "acctrain.recipes.causal_lm:CausalLM",
    "token-classification": "acctrain.recipes.token_classification:TokenClassification",
    "image-classification": "acctrain.recipes.image_classification:ImageClassification",
    "embedding": "acctrain.recipes.embedding:Embedding",
    "preference": "acctrain.recipes.preference:Preference",
}
SCRIPT = "acctrain.core.recipe:Script"  # how run folders name a recipe from `Recipe.from_parts`


def recipe_name(recipe: object) -> str:
    """`TextClassification` is text-classification."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(recipe).__name__).strip("_").lower()


def recipe_fields(recipe: Any) -> list[dataclasses.Field[Any]]:
    """The settings of a recipe, or of its class."""
    return [field for field in dataclasses.fields(recipe) if field.init] if dataclasses.is_dataclass(recipe) else []


def output_dir(recipe: object, config: TrainConfig) -> Path | Url:
    return locate(config.output_dir or Path("runs", recipe_name(recipe)))


def run_settings(recipe: Any, config: TrainConfig, folder: Path) -> dict[str, Any]:
    """The contents of `config.yaml`. Paths hold from any working directory; those inside `folder` stay relative."""
    values = {field.name: _plain(getattr(recipe, field.name), folder) for field in recipe_fields(recipe)}
    settings = plain(config) | {"recipe": {"class": _reference(type(recipe), folder), **values}}
    if config.init_from and not isinstance(locate(config.init_from), Url):
        settings["init_from"] = os.path.abspath(os.path.expanduser(config.init_from))
    del settings["resume"]  # it is about one job, and repeating `false` would set the run aside again
    del settings["trust_checkpoint"]  # a folder must not vouch for itself
    if os.path.isabs(config.output_dir or ""):
        del settings["output_dir"]
    return settings


def _reference(cls: type, folder: Path) -> str:
    reference = f"{cls.__module__}:{cls.__qualname__}"
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    # Loading a recipe by path runs its file, which for a script is safe only behind a main guard.
    own_file = file and "." not in cls.__module__ and getattr(module, cls.__name__, None) is cls
    if own_file and (cls.__module__ != "__main__" or "__main__" in Path(str(file)).read_text(errors="replace")):
        return f"{_plain(Path(str(file)), folder)}:{cls.__qualname__}"
    names = {value: name for name, value in BUILT_IN.items()} | {"acctrain.recipe:Script": SCRIPT}
    return names.get(reference, reference)


def _plain(value: Any, folder: Path) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, Path) or (type(value) is str and re.search(r"\w[/.]|[/.]\w", value) and len(value) < 4096):
        path = Path(os.path.abspath(value))
        if not (os.path.exists(path) or next(glob.iglob(str(path)), None)):
            return str(value)
        return os.path.relpath(path) if path.is_relative_to(folder) else str(path)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = vars(value)
    if isinstance(value, list | tuple) and len(value) <= 1000:
        return [_plain(item, folder) for item in value]
    if isinstance(value, dict) and len(value) <= 1000:
        return {str(key): _plain(item, folder) for key, item in value.items()}
    return value if value is None or type(value) in (bool, int, float, str) else f"<{type(value).__name__}>"
