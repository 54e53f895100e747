"""This module puts a new export in the place of an earlier one on a disk, and leaves the user's own files alone."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from acctrain.errors import UsageError, first_few
from acctrain.folder import atomic
from acctrain.folder.layout import RunFolder
from acctrain.folder.ownership import RECORD, WEIGHTS, LocalFiles, Replacement, backup_name, plan_replacement

logger = logging.getLogger(__name__)

_OVERWRITE = "--overwrite (overwrite=True in Python)"


@contextmanager
def swapped_in(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which then becomes a run's `model/` in one step, with the user's files from the old one.

    They are hard-linked into it beforehand, so no kill can lose them. One that is in the way is kept under a new name.
    """
    path = path.resolve()  # a link to another disk stays a link
    atomic.recover(path)
    with atomic.new_folder(path) as folder:
        yield folder
        plan = _plan(path, folder, in_run_folder=True)
        atomic.write_text(folder / RECORD, plan.record())
        if path.is_dir():
            _carry_over(path, folder, {path / name for name in (*plan.ours, RECORD)}, plan, root=path)


@contextmanager
def merged_into(
    path: Path, *, run: RunFolder | None = None, overwrite: bool = False, trained: bool = True
) -> Iterator[Path]:
    """Yield an empty folder, whose files then move into `path`, where they replace an earlier export.

    Without `overwrite` it refuses to replace a file of the user's, the `model/` of another run than `run`, or a trained
    model by one that is not `trained`.
    """
    if path.exists() and not path.is_dir():
        raise UsageError(f"{path} is a file, and a model needs a folder. Choose another name.")
    if not overwrite and not (run and path.resolve() == run.model.resolve()):
        _refuse_a_run_s_model(path)
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path) as name:
        folder = Path(name)
        yield folder
        plan = _plan(path, folder, overwrite=overwrite)
        if plan.in_the_way and not overwrite:
            raise UsageError(
                f"{path} holds {first_few(plan.in_the_way, 3)}, which acctrain did not write or which you have edited, "
                f"and the model cannot go there without replacing that. Choose another folder, or pass {_OVERWRITE}."
            )
        if plan.holds_trained_model and not (trained or overwrite):
            raise UsageError(
                f"{path} holds a trained model, and these weights have had no training: the trainer has not run, and "
                "found no checkpoint. Check output_dir. If you mean it, pass overwrite=True."
            )
        for file in plan.new:
            atomic.sync(folder / file)
        atomic.write_text(path / RECORD, plan.interim_record())
        for file in sorted(plan.new, key=lambda file: file.endswith(WEIGHTS)):
            (path / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).replace(path / file)
        for file in {*plan.stale, *plan.in_the_way} - plan.new.keys():
            (path / file).unlink()
            parent = (path / file).parent
            if parent != path and not any(parent.iterdir()):
                parent.rmdir()
        atomic.write_text(path / RECORD, plan.record(trained=trained))


def files_below(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def warn_of_backup(folder: Path | str, name: str, backup: str) -> None:
    logger.warning("Your own %s in %s was in the new model's way. It is now %s.", name, folder, backup)


def _refuse_a_run_s_model(path: Path) -> None:
    """Refuse a run's `model/`. Its files are acctrain's, so they would be replaced as any earlier export is."""
    for spelling in (path, path.resolve()):  # A run's model/ may be a link, or be reached by one.
        if spelling.name == "model" and RunFolder(spelling.parent).has_run_records():
            raise UsageError(
                f"{path} is the model of another run, {spelling.parent}. Choose another folder, or pass {_OVERWRITE}."
            )


def _plan(path: Path, folder: Path, *, in_run_folder: bool = False, overwrite: bool = False) -> Replacement:
    """Plan the replacement, and take out of `folder` what is not to be written."""
    names = files_below(folder)
    plan = plan_replacement(
        LocalFiles(path), LocalFiles(folder), names, in_run_folder=in_run_folder, overwrite=overwrite
    )
    for name in set(names) - plan.new.keys():
        (folder / name).unlink()
    return plan


def _carry_over(source: Path, target: Path, ours: set[Path], plan: Replacement, root: Path) -> None:
    """Link or copy everything in `source` into `target`, except `ours`."""
    for item in sorted(set(source.iterdir()) - ours):
        name = item.relative_to(root).as_posix()
        copy = target / item.name
        is_folder = item.is_dir() and not item.is_symlink()
        if name in plan.new and name not in plan.in_the_way and item.is_file():  # the same bytes as the new one
            continue
        if name in plan.in_the_way or (copy.exists() and not (is_folder and copy.is_dir())):
            copy = target / backup_name(item.name, [*os.listdir(source), *os.listdir(target)])
            warn_of_backup(source, item.name, copy.name)
        if is_folder:
            copy.mkdir(exist_ok=True)
            _carry_over(item, copy, ours, plan, root)
            shutil.copymode(item, copy)
            if any(item.iterdir()) and not any(copy.iterdir()):  # it held only stale files of ours
                copy.rmdir()
        else:
            atomic.link_or_copy(item, copy)
