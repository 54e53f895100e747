"""This module estimates the seconds of each piece of work. `decision.py` weighs them against the time that is left."""

import math
from dataclasses import dataclass, field
from statistics import median_low

_ASSUMED_DISK_SPEED = 150e6  # bytes a second, until a write has been timed
_SLACK = 1.3  # the factor of safety on what has been timed
SIGNAL_GRACE = 1.5  # seconds that a step may run on after a signal; a launcher may kill us 5 s after it


def exit_margin(startup: float, limit: float, *, exits: bool) -> float:
    """Return the seconds to keep for exiting, which is slow where starting was, as on a network file system."""
    leaving = min(1.5 + 0.2 * startup, 10.0) if exits else 0.2
    spare = min(0.01 * limit, 30.0) if limit < math.inf else 0.0
    return leaving + spare


def untimed_write(size: int) -> float:
    """Return a guess at the seconds that writing `size` bytes takes, for use until a write has been timed."""
    return 0.2 + size / _ASSUMED_DISK_SPEED


@dataclass
class Costs:
    """These are the seconds to reserve for each piece of a job's work."""

    step: float = 0.0  # a slow one counts at once, and then fades
    save: float = 0.0
    export: float = 0.0
    exit: float = 0.0
    save_upload: float = 0.0
    export_upload: float = 0.0
    evaluation: float | None = None  # None until it has been timed
    unstoppable: float = math.inf  # the part of `step` that cannot be given up halfway
    timed: dict[str, float] = field(default_factory=dict)  # without margins, for the next job
    recent: list[float] = field(default_factory=list)  # the last steps' seconds

    @property
    def closing(self) -> float:
        """Return the seconds that it takes to save, export, upload and exit."""
        return self.save + self.save_upload + self.export + self.export_upload + self.exit

    @property
    def pace(self) -> float:
        """Return the seconds of a usual step. One slow step does not set it, and a job's first alone gives 0."""
        if len(self.recent) == 1:
            return 0.0
        return median_low(self.recent or [self.step])

    def stepped(self, seconds: float, unstoppable: float) -> None:
        """Record a step's seconds, and how many of them could not have been interrupted."""
        decay = 0.9 if len(self.recent) > 1 else 0.0
        self.step = max(seconds, decay * self.step + (1 - decay) * seconds)
        self.unstoppable = max(unstoppable, decay * min(self.unstoppable, self.step) + (1 - decay) * unstoppable)
        self.recent = [*self.recent[-2:], seconds]

    def took(self, name: str, seconds: float) -> None:
        """Record the seconds that a "save", an "export" or an "evaluation" took, and reserve them with a margin."""
        self.timed[name] = seconds
        setattr(self, name, _SLACK * seconds + 0.1)

    def uploads_take(self, save: float, export: float, job: float) -> None:
        """Reserve time for the uploads of a checkpoint and of the export.

        The export gets none if it would take a quarter of the `job` from training: the run's last job can make up for
        it.
        """
        self.save_upload = _SLACK * save
        self.export_upload = _SLACK * export if export < job / 4 else 0.0

    def evaluation_may_fit(self, seconds: float) -> bool:
        """Return whether an evaluation is worth trying in `seconds`. It is generous, as an estimate can be wrong."""
        return self.timed.get("evaluation", 0.0) < 3 * seconds
