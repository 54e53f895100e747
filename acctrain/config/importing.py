"""Import the code that a user names by a file or a module."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from acctrain.config.fields import check_names
from acctrain.errors import UsageError


def import_named(reference: str) -> Any:
    """Return what `file.py:name` or `module:name` refers to."""
    source, _, name = reference.rpartition(":")
    module = import_source(source)
    if not hasattr(module, name):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        check_names([name], own, f"name in {source},")
    return getattr(module, name)


def import_source(source: str) -> ModuleType:
    """Import a file, if `source` ends in .py, and else a module."""
    return _load_file(Path(source)) if source.endswith(".py") else _load_module(source)


def _load_file(path: Path) -> ModuleType:
    """Import a file under its own name. As with `python file.py`, it can import its neighbours."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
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
    if not name.startswith("acctrain."):  # A copied folder must not stand in for a library that is not installed.
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"There is no module {name}. Install it, or give a path, as in file.py:NAME.") from None
