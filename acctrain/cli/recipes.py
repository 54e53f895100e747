"""From a recipe's name and its settings as typed to a `Recipe`."""

import dataclasses
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from acctrain.config.fields import check_names, coerce
from acctrain.config.recipes import BUILT_IN, SCRIPT, recipe_fields
from acctrain.errors import UsageError


def load_recipe_class(reference: str) -> Any:
    """The class behind a built-in name, `file.py[:Class]` or `module:Class`."""
    if reference.startswith(("__main__:", SCRIPT)):
        raise UsageError(
            "This run's recipe lives in a notebook, or in a script that importing would run. "
            "Use a Trainer there: it has fit() and save_model(path)."
        )
    source, _, name = BUILT_IN.get(reference.replace("_", "-"), reference).partition(":")
    if not (name or source.endswith(".py")):
        raise UsageError(
            f"Unknown recipe '{reference}'. Give one of {', '.join(BUILT_IN)}, file.py[:Class] or module:Class."
        )
    module = _load_file(Path(source)) if source.endswith(".py") else _load_module(source)

    from acctrain.recipe import Recipe

    found = {
        key: cls
        for key, cls in vars(module).items()
        if inspect.isclass(cls) and issubclass(cls, Recipe) and cls is not Recipe
    }
    if name:
        check_names([name], found, f"recipe class in {source},")
        return found[name]
    own = [key for key, cls in found.items() if cls.__module__ == module.__name__]
    if len(own) != 1:
        advice = (
            f"Choose one: {', '.join(f'{source}:{key}' for key in own)}." if own else "Subclass acctrain.Recipe in it."
        )
        raise UsageError(f"{source} defines {len(own)} recipes. {advice}")
    return found[own[0]]


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


def make_recipe(cls: Any, values: Mapping[str, Any]) -> Any:
    fields = recipe_fields(cls)
    check_names(values, [field.name for field in fields], "setting", "recipe.")
    if missing := [flag(f"recipe.{field.name}") for field in fields if is_required(field) and field.name not in values]:
        raise UsageError(f"{cls.__name__} needs {' and '.join(missing)}. Add --help to see what it takes.")
    types = get_type_hints(cls) if values else {}
    return cls(**{name: coerce(f"recipe.{name}", value, types[name]) for name, value in values.items()})


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _load_file(path: Path) -> ModuleType:
    """As `python file.py` would, so that the file can import its neighbours, but under its own name."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no recipe file {path}. Check the path.")
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def _load_module(name: str) -> ModuleType:
    sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name}. Install it, or give the recipe as file.py:Class.") from None
