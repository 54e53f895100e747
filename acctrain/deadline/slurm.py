"""This module finds the deadline of the Slurm job that this process runs in."""

import logging
import math
import os
import subprocess
import time

from acctrain.config.units import parse_duration

logger = logging.getLogger(__name__)


def slurm_seconds_left() -> float:
    """Return the seconds until the Slurm job ends, or infinity if there is none or its end is not known."""
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdigit() and int(end):
        return int(end) - time.time()
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return math.inf
    try:
        command = ["squeue", "-h", "-j", job, "-o", "%L"]
        left = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
        if left in ("UNLIMITED", "NOT_SET"):
            return math.inf
        return 0.0 if left in ("0:00", "INVALID") else parse_duration(left) - 1  # squeue counts in whole seconds
    except (OSError, subprocess.SubprocessError, IndexError, ValueError) as error:
        logger.warning("squeue did not tell when Slurm job %s ends (%s). Set time_limit to stop in time.", job, error)
        return math.inf
