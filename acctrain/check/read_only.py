"""Keeping a rehearsal from writing files, since what it would cache there is zeros."""

import os
import resource
import sys
import tempfile
from typing import Any, NoReturn

import safetensors.torch
import torch

_CHANGES = {"os.rename", "os.remove", "os.truncate", "os.link", "os.symlink", "shutil.rmtree"}


def forbid_writing() -> None:
    """Forbid writing files for the rest of this process's life.

    Compiled code that opens a file itself can put nothing into it.
    """
    tempfile.gettempdir()  # Its first call writes a file.
    sys.dont_write_bytecode = True
    sys.addaudithook(_audit)
    vars(torch._C)["PyTorchFileWriter"] = vars(safetensors.torch)["serialize_file"] = _refuse
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) and not isinstance(path, int) and path != os.devnull:
            _refuse(path)
    elif event in _CHANGES:
        _refuse()


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise PermissionError("the recipe writes a file, which would be left holding zeros")
