"""This module makes the tasks of `srun` and `mpirun` the ranks of one job, by setting torchrun's variables."""

import os
import re
import zlib
from typing import NamedTuple

import psutil

from acctrain.errors import UsageError
from acctrain.launching.launcher import is_dedicated

LAUNCHER = "ACCTRAIN_CLUSTER_LAUNCHER"
KEEP_APART = "If each task is meant to train a run of its own, set WORLD_SIZE=1."
_PORTS = range(15000, 29000)  # below torchrun's, and below those that Linux gives to outgoing connections


class Task(NamedTuple):
    """A task is one process that `srun` or `mpirun` has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    job: str
    """All the job's tasks agree on this text, and another job on the same machine has a different one."""
    hosts: str
    """These are the job's machines as Slurm lists them, or "" if they are not known."""


def adopt_cluster_ranks() -> None:
    """Set torchrun's variables from those of `srun` or `mpirun`.

    It does nothing in a lone task, under another launcher, or in a program that only hosts the run, as Ray does.
    """
    if "RANK" in os.environ or os.environ.get("WORLD_SIZE") == "1" or not is_dedicated():
        return
    task = _open_mpi_task() or _mpich_task() or _slurm_task()  # mpirun may itself have used srun.
    if task is None or task.size == 1:
        return
    os.environ["MASTER_ADDR"] = os.environ.get("MASTER_ADDR") or _main_host(task)
    os.environ.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(task.job.encode()) % len(_PORTS)]))
    os.environ.update(
        {
            LAUNCHER: task.launcher,
            "RANK": str(task.rank),
            "WORLD_SIZE": str(task.size),
            "LOCAL_RANK": str(task.local_rank),
            "LOCAL_WORLD_SIZE": str(task.local_size),
        }
    )


def refuse_different_runs(folders: list[str]) -> None:
    """Raise if the tasks name different run folders, since they were then not meant to be one job."""
    if others := set(folders) - {folders[0]}:
        raise UsageError(
            f"The {len(folders)} tasks of {os.environ[LAUNCHER]} form one job, but name different run folders, such as "
            f"{folders[0]} and {min(others)}. {KEEP_APART}"
        )


def first_host(hosts: str) -> str:
    """Return the first name of a list such as `rack[1-2]-gpu[07,09-12],login`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _main_host(task: Task) -> str:
    if task.local_size == task.size:
        return "127.0.0.1"
    if not task.hosts:
        raise UsageError(
            "mpirun does not tell its tasks where the first of them runs. Give them that machine's name in "
            "MASTER_ADDR, as in: mpirun ... env MASTER_ADDR=node1 acctrain train ..."
        )
    return first_host(task.hosts)


def _slurm_task() -> Task | None:
    """Return this process's `srun` task, if it is one.

    A batch script has no step. Under `srun --pty`, only the first task has the user's shell.
    """
    env = os.environ
    if "SLURM_STEP_NUM_TASKS" not in env or "SLURM_PTY_PORT" in env:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 8(x2),4
    tasks_by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return Task(
        "srun",
        rank=int(env["SLURM_PROCID"]),
        size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks_by_node[int(env["SLURM_NODEID"])],
        job=f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}",
        hosts=env["SLURM_STEP_NODELIST"],
    )


def _open_mpi_task() -> Task | None:
    env = os.environ
    if "OMPI_COMM_WORLD_SIZE" not in env:
        return None
    return Task(
        "mpirun",
        rank=int(env["OMPI_COMM_WORLD_RANK"]),
        size=int(env["OMPI_COMM_WORLD_SIZE"]),
        local_rank=int(env["OMPI_COMM_WORLD_LOCAL_RANK"]),
        local_size=int(env["OMPI_COMM_WORLD_LOCAL_SIZE"]),
        job=env.get("PMIX_NAMESPACE", ""),
        hosts=env.get("SLURM_JOB_NODELIST", ""),
    )


def _mpich_task() -> Task | None:
    """Return this process's MPICH task, if it is one. Its job has no name, so on one machine its proxy names it."""
    env = os.environ
    if "MPI_LOCALRANKID" not in env:
        return None
    size = int(env["PMI_SIZE"])
    local_size = int(env["MPI_LOCALNRANKS"])
    proxies = [parent.pid for parent in psutil.Process().parents() if "pmi_proxy" in parent.name()]
    return Task(
        "mpirun",
        rank=int(env["PMI_RANK"]),
        size=size,
        local_rank=int(env["MPI_LOCALRANKID"]),
        local_size=local_size,
        job=str(proxies[:1]) if size == local_size else env.get("SLURM_JOB_ID", ""),
        hosts=env.get("SLURM_JOB_NODELIST", ""),
    )
