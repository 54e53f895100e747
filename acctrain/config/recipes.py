"""How recipes are named in commands and in `config.yaml`."""

import dataclasses
import glob
import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

from acctrain.config.recording import DEFAULT, anchored, is_left_out, record_field
from acctrain.config.settings import TrainConfig, plain
from acctrain.config.url import Url, locate
from acctrain.redaction import SECRET, is_secret, redacted, redacted_settings, secrets_in

SCRIPT = "acctrain.core.recipe:Script"  # Run folders give this name to a recipe from `Recipe.from_parts`.


def recipe_name(recipe: object) -> str:
    return hyphenated(type(recipe).__name__)


def hyphenated(class_name: str) -> str:
    """Spell a class's name as commands and folders do: `LinearProbe` becomes linear-probe."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", class_name).strip("_").lower()


def recipe_fields(recipe: Any) -> list[dataclasses.Field[Any]]:
    """Return the fields of a recipe, or of its class, that are settings."""
    return [field for field in dataclasses.fields(recipe) if field.init] if dataclasses.is_dataclass(recipe) else []


def output_dir(recipe: object, config: TrainConfig) -> Path | Url:
    """Return the run folder: the one that was given, or else runs/RECIPE."""
    return locate(config.output_dir or Path("runs", recipe_name(recipe)))


def run_settings(recipe: Any, config: TrainConfig, folder: Path) -> dict[str, Any]:
    """Return the contents of `config.yaml`, which hold no secret. Paths outside the run's `folder` are absolute."""
    settings = redacted_settings(plain(config)) | {"recipe": recorded_recipe(recipe, folder)}
    if config.init_from and not isinstance(locate(config.init_from), Url):
        settings["init_from"] = os.path.abspath(os.path.expanduser(config.init_from))
    del settings["resume"]  # It is about one job, and repeating `false` would set the run aside again.
    del settings["trust_checkpoint"]  # A folder must not vouch for itself.
    if os.path.isabs(config.output_dir or ""):
        del settings["output_dir"]
    return settings


def recorded_recipe(recipe: Any, folder: Path) -> dict[str, Any]:
    """Return the recipe's class and its fields, as `config.yaml` holds them."""
    types = dict[str, Any]()
    secrets = set(secrets_in(recipe))
    with suppress(NameError):  # A class that is defined in a function may name its local types.
        types = get_type_hints(type(recipe))
    values = {
        field.name: record_field(field, getattr(recipe, field.name), types.get(field.name, Any), folder, secrets)
        for field in recipe_fields(recipe)
    }
    return {"class": recipe_reference(type(recipe), folder), **values}


def changed_fields(saved: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the fields that differ between two recorded recipes, each with its old and its new value, safe to show."""
    return {
        name: (redacted_settings(saved[name]), new)
        for name, new in current.items()
        if name in saved and not is_secret(name, saved[name]) and not same_value(saved[name], new)
    }


def same_value(old: Any, new: Any) -> bool:
    """Return whether two recorded values mean the same. What was left out of either cannot count as a change."""
    old, new = json.loads(json.dumps([old, new]))  # A checkpoint's copy has texts for keys.
    return _same(old, new)


def _same(old: Any, new: Any) -> bool:
    if old == new or SECRET in (old, new) or new == DEFAULT:
        return True
    is_spelt_out = new is not None and (not isinstance(new, str) or is_left_out(new, str))
    if is_spelt_out and isinstance(old, str) and re.fullmatch(r"<\w+>", old):  # Older runs recorded only a type's name.
        return True
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        old = redacted_settings(old)
        secret = {name for side in (old, new) for name, item in side.items() if item == SECRET}
        return old.keys() - secret == new.keys() - secret and all(
            _same(old[name], new[name]) for name in old.keys() - secret
        )
    if isinstance(old, str) and isinstance(new, str):
        return _matches_redacted(old, new) or _same_path(old, new)
    return repr(old) == repr(new)  # NaN


def _matches_redacted(old: str, new: str) -> bool:
    """Return whether `new` is `old` with its secrets left out, as when an older run recorded them."""
    pattern = ".+".join(map(re.escape, new.split(SECRET)))
    return redacted(old) == new or (SECRET in new and bool(re.fullmatch(pattern, old)))


def _same_path(old: str, new: str) -> bool:
    """Return whether two paths are one, or one command's on two machines. The data itself has checks of its own."""
    if not os.path.isabs(old) and not os.path.isabs(new):
        return os.path.exists(new) and os.path.normpath(old) == os.path.normpath(new)
    if os.path.realpath(old) == os.path.realpath(new):
        return True
    if not os.path.isabs(old):
        return False
    old = os.path.normpath(old)
    is_gone = not any(glob.iglob(old.partition(":")[0]))  # A recipe's file is followed by its class.
    is_here = bool(new) and any(glob.iglob(new.partition(":")[0]))
    has_other_root = is_here and old.endswith(f"/{os.path.relpath(new)}")
    last = 2 if Path(old).name == "model" else 1  # Every run has a folder of that name.
    has_moved = is_gone and (is_here or os.path.isabs(new)) and Path(old).parts[-last:] == Path(new).parts[-last:]
    return has_other_root or has_moved


def recipe_reference(cls: type, folder: Path) -> str:
    """Return the name by which a command loads a recipe's class."""
    if name := vars(cls).get("command_name"):
        return name
    reference = f"{cls.__module__}:{cls.__qualname__}"
    module = sys.modules.get(cls.__module__)
    file = getattr(module, "__file__", None)
    # Loading a recipe by path runs its file, which for a script is safe only behind a main guard.
    own_file = file and "." not in cls.__module__ and getattr(module, cls.__name__, None) is cls
    if own_file and (cls.__module__ != "__main__" or "__main__" in Path(str(file)).read_text(errors="replace")):
        return f"{anchored(os.path.abspath(str(file)), folder)}:{cls.__qualname__}"
    return SCRIPT if reference == "acctrain.recipe:Script" else reference
