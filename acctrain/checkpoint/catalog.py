"""List a run's checkpoints, and choose which to resume from and which to keep. It does not import torch."""

import logging

from acctrain.checkpoint import manifest
from acctrain.errors import Refusal
from acctrain.folder.layout import CHECKPOINT, START_AFRESH, RunFolder
from acctrain.folder.store import Store

logger = logging.getLogger(__name__)


class NoWholeCheckpoint(Refusal):
    """A run has had checkpoints, and all are damaged or gone."""


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


class Catalog:
    """A catalog lists, checks and prunes the checkpoints in a run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @property
    def store(self) -> Store:
        return self.folder.store

    def names(self) -> dict[int, str]:
        """Return the checkpoints' names by step, oldest first."""
        matches = filter(None, map(CHECKPOINT.fullmatch, self.store.list()))
        return dict(sorted((int(match[1]), match[0]) for match in matches))

    def newest_whole(self) -> str | None:
        """Return the name of the newest undamaged checkpoint, or None if the run has never had one."""
        names = self.names().values()
        for name in names:
            manifest.check_format(self.folder.shown / "checkpoints" / name, self.store.read(name, manifest.MANIFEST))
        for name in reversed(names):
            if (damage := manifest.find_damage(self.store.get(name))) is None:
                return name
            path = self.folder.shown / "checkpoints" / name
            logger.warning("The checkpoint %s is damaged: %s. Looking for the one before.", path, damage)
        if names or self.folder.read_journal().get("checkpoint"):
            raise NoWholeCheckpoint(
                f"No whole checkpoint is left in {self.folder.shown}, so the run cannot resume. {START_AFRESH}"
            )
        return None

    def discard_after(self, step: int) -> None:
        """Move damaged checkpoints from beyond `step` aside, so that they never count among those kept."""
        for later, name in self.names().items():
            if later > step:
                for earlier in [name for name in self.store.list() if name.startswith("damaged-")]:
                    self.store.delete(earlier)
                self.store.rename(name, f"damaged-{later:08d}")

    def prune(self, keep: int) -> None:
        for name in list(self.names().values())[:-keep]:
            self.store.delete(name)
