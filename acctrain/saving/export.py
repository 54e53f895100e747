"""Writing the model that a run is for."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from acctrain.core.order import seed_generators
from acctrain.core.weights import evaluating, named_weights, unwrap
from acctrain.errors import RunFailed
from acctrain.runtime.team import Team
from acctrain.training.learner import Learner
from acctrain.training.sharding import gather_weights

Staging = Callable[[Path], AbstractContextManager[Path]]


def export_model(learner: Learner, team: Team, path: Path, staging: Staging, seconds: float = math.inf) -> bool:
    """Export the best weights, else the averaged, else the current. Every process must call it.

    False means that `seconds` ran out, and that `path` is as it was.
    """
    with learner.holding(best=True), team.patient():
        whole = gather_weights(learner.parameters | learner.buffers(), keep=team.is_main) if learner.sharded else {}

        def write() -> bool:
            if not team.is_main:
                return True
            model = learner.model
            if learner.sharded:
                seed_generators(learner.config.seed)
                model = unwrap(learner.recipe.build_model())
                for name, tensor in named_weights(model).items():
                    tensor.data = whole[name]
            try:
                with staging(path) as folder, evaluating(model):
                    learner.recipe.export(model, folder)
            except OSError as error:
                raise RunFailed(f"Could not write the model to {path}: {error}. Make room, then try again.") from error
            return True

        return all(team.gather(team.interrupts.attempt(write, seconds=seconds, grace=math.inf)))


@contextmanager
def merged_into(path: Path) -> Iterator[Path]:
    """An empty folder whose files then move into `path`. Whatever else the user keeps there stays."""
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=path) as folder:
        yield Path(folder)
        for file in [item for item in Path(folder).rglob("*") if item.is_file()]:
            target = path / file.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
