"""Make an Accelerator whose processes are connected, or say why they are not."""

import atexit
import logging
import multiprocessing.context
import os
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import patch_environment

from acctrain.errors import RunFailed, UsageError, first_line
from acctrain.launching.cluster import KEEP_APART, LAUNCHER
from acctrain.launching.launcher import launcher_option
from acctrain.launching.rounds import number_of_round
from acctrain.parallel.devices import refuse_several_on_apple_gpu

logger = logging.getLogger(__name__)

FOREVER = timedelta(days=7)  # the watchdog finds hangs; a collective's own timeout would blame whoever waits
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)

_UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_USE_SEVERAL = (
    "For several CPU processes, use `acctrain train --processes N`, torchrun, "
    "or `accelerate launch --config_file accelerate_configs/cpu.yaml --num_processes N`."
)


def connect(accelerator: Accelerator | None) -> Accelerator:
    """Check the given Accelerator, or make one. Every rank must call it."""
    _refuse_unsupported(accelerator)
    if accelerator is None:
        accelerator = _new_accelerator()
    check_connected(accelerator.num_processes, "Let the Trainer make the Accelerator, or use Accelerator(cpu=True)")
    if accelerator.num_processes == 1:
        _check_alone()
    return accelerator


def check_connected(processes: int, advice: str) -> None:
    started = int(os.environ.get("WORLD_SIZE", 1))
    if started > 1 and processes != started:
        raise UsageError(
            f"The launcher started {started} processes, but they are not connected: each would train alone. "
            f"{advice}, and make no PartialState before it."
        )


def _new_accelerator() -> Accelerator:
    if is_initialized():
        cpu = AcceleratorState().device.type == "cpu"
    else:
        cpu = not torch.accelerator.is_available() or launcher_option("use_cpu") is True or launcher_uses("CPU")
        if not cpu:
            refuse_several_on_apple_gpu(int(os.environ.get("WORLD_SIZE", 1)))
        _reconnect_after_restart(cpu)
        _rendezvous_tasks(cpu)
        # A fork ends without tearing anything down, and disconnecting would wait for a failed step's collectives.
        if not isinstance(multiprocessing.current_process(), multiprocessing.context.ForkProcess):
            atexit.register(_disconnect)
    # The trainer shards the model itself, the same way on every device.
    ours = {"ACCELERATE_USE_FSDP": "false", "ACCELERATE_USE_PARALLELISM_CONFIG": "false"}
    with patch_environment(**ours, OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", "1")):
        return Accelerator(cpu=cpu, kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=FOREVER)])


def _reconnect_after_restart(cpu: bool) -> None:
    """Connect under fresh keys after a restart, since the launcher's store still holds the last round's addresses."""
    is_shared = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("WORLD_SIZE", "1") != "1"
    if is_shared and not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://"))
        if (number := number_of_round(store, rank, size)) > 1:
            _init_process_group(dist.PrefixStore(f"round {number}", store), rank, size, cpu)


def _rendezvous_tasks(cpu: bool) -> None:
    """Connect the tasks of `srun` or `mpirun` within a timeout. Unlike torchrun, they do not ensure that all start."""
    if LAUNCHER not in os.environ or dist.is_initialized():
        return
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunFailed(
            f"The {os.environ['WORLD_SIZE']} tasks of {os.environ[LAUNCHER]} could not meet at {place} "
            f"({first_line(error)}). Set MASTER_ADDR and MASTER_PORT to a free port on the first task's machine. "
            f"{KEEP_APART}"
        ) from None
    store.set_timeout(FOREVER)
    _init_process_group(store, rank, size, cpu)


def _init_process_group(store: dist.Store, rank: int, size: int, cpu: bool) -> None:
    device = None if cpu else torch.accelerator.current_accelerator()
    backend = dist.get_default_backend_for_device(device) if device else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=FOREVER)


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _refuse_unsupported(accelerator: Accelerator | None) -> None:
    for key, name in _UNSUPPORTED.items():
        if launcher_uses(key) or (accelerator and accelerator.distributed_type == getattr(DistributedType, key, None)):
            raise UsageError(f"{name} is not supported. To shard a model, use accelerate_configs/fsdp.yaml.")
    if launcher_uses("FSDP") and os.environ.get("FSDP_VERSION", "2") != "2":
        raise UsageError("FSDP version 1 is not supported. Set fsdp_version: 2, as accelerate_configs/fsdp.yaml does.")
    if launcher_uses("PARALLELISM_CONFIG"):
        for kind in ("TP", "CP", "SP"):
            if os.environ.get(f"PARALLELISM_CONFIG_{kind}_SIZE", "1") != "1":
                raise UsageError(
                    f"parallelism_config's {kind.lower()}_size is not supported. "
                    "Use dp_shard_size and dp_replicate_size."
                )
    if accelerator and accelerator.gradient_accumulation_steps > 1:
        logger.warning(
            "The Accelerator's gradient_accumulation_steps is not used. batch_size is that of a whole update, and "
            "micro_batch_size splits it."
        )


def _check_alone() -> None:
    """Refuse a lone process where several were asked for: `accelerate launch --cpu --num_processes 2` starts one."""
    for option in ("num_processes", "num_machines"):
        asked = launcher_option(option)
        if str(asked).isdigit() and int(asked) > 1:
            raise UsageError(f"The launcher was given {option}={asked}, but started one lone process. {_USE_SEVERAL}")
    if "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        logger.warning("MASTER_ADDR is set, but only one process was started. %s", _USE_SEVERAL)


def launcher_uses(feature: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() in ("true", "1")
