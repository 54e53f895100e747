"""Read an Accelerate config's sharding options, which `accelerate launch` hands on in environment variables.

They are read here, since Accelerate ignores its FSDP on CPUs, and the trainer shards the same way on every device.
"""

import logging
import os
from dataclasses import dataclass

from acctrain.errors import UsageError
from acctrain.launching.launcher import launcher_option
from acctrain.parallel.connect import launcher_uses
from acctrain.parallel.group import ProcessGroup

logger = logging.getLogger(__name__)

# FSDP1's strategies, which configs still use: whether to reshard after the forward pass, and what the shards span.
_STRATEGIES = {
    "FULL_SHARD": (True, "job"),
    "SHARD_GRAD_OP": (False, "job"),
    "NO_SHARD": (True, "process"),
    "HYBRID_SHARD": (True, "machine"),
    "HYBRID_SHARD_ZERO2": (False, "machine"),
}
_POLICIES = ("", "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_READ = {
    "activation_checkpointing",
    "auto_wrap_policy",
    "cpu_ram_efficient_loading",
    "min_num_params",
    "offload_params",
    "reshard_after_forward",
    "sharding_strategy",
    "transformer_layer_cls_to_wrap",
    "version",
}
# Options that are not read, each with the value that says what the trainer does anyway.
_FIXED = {
    "activation_checkpointing_offload": "false",
    "backward_prefetch": "backward_pre",
    "forward_prefetch": "false",
    "ignored_modules": "",
    "state_dict_type": "sharded_state_dict",
    "sync_module_states": "true",
    "use_orig_params": "true",
}


@dataclass(frozen=True)
class ShardingOptions:
    """These are the FSDP options that the trainer follows."""

    shards: int = 1
    """This many ranks share one copy of the model. The job's other ranks hold replicas of their shards."""
    reshards: bool = True
    policy: str = ""
    classes: tuple[str, ...] = ()
    fewest_parameters: int = 0
    offloads: bool = False
    recomputes: bool = False
    loads_slices: bool = False
    """This is true if the config explicitly asks that no process load the whole model."""


def read_sharding(group: ProcessGroup) -> ShardingOptions:
    """Return the launcher's sharding options, and warn of each that has no effect."""
    if getattr(group.accelerator.state, "fsdp_plugin", None):
        logger.warning("The Accelerator's fsdp_plugin is not read. Give its options in an Accelerate config.")
    if not launcher_uses("FSDP"):
        return ShardingOptions()
    in_file = {str(key).removeprefix("fsdp_") for key in launcher_option("fsdp_config") or ()}
    reshards, span = _strategy()
    shards = _count_shards({"job": group.size, "machine": group.local_size, "process": 1}[span], group.size)
    policy = _value("auto_wrap_policy").upper()
    if policy not in _POLICIES:
        raise UsageError(f"fsdp_auto_wrap_policy cannot be {policy}. Give one of {', '.join(_POLICIES[1:])}.")
    classes = tuple(filter(None, map(str.strip, _value("transformer_layer_cls_to_wrap").split(","))))
    offloads = _value("offload_params") == "true"
    recomputes = _value("activation_checkpointing") == "true"

    unused = {name for name, usual in _FIXED.items() if _value(name).lower() not in ("", "none", usual)}
    unused |= in_file - _READ - _FIXED.keys()
    moot = {
        "offload_params": offloads and (shards == 1 or group.device.type == "cpu"),
        "activation_checkpointing": recomputes and shards == 1,
        "transformer_layer_cls_to_wrap": classes and policy in ("SIZE_BASED_WRAP", "NO_WRAP"),
        "min_num_params": "min_num_params" in in_file and policy != "SIZE_BASED_WRAP",
    }
    unused |= {name for name, is_moot in moot.items() if is_moot}
    if unused:
        names = ", ".join(f"fsdp_{name}" for name in sorted(unused))
        logger.warning("These options of the Accelerate config have no effect on this job: %s.", names)
    return ShardingOptions(
        shards=shards,
        reshards=reshards,
        policy=policy or ("TRANSFORMER_BASED_WRAP" if classes else ""),
        classes=classes,
        fewest_parameters=int(float(_value("min_num_params") or 1e8)),
        offloads=offloads,
        recomputes=recomputes,
        loads_slices="cpu_ram_efficient_loading" in in_file and _value("cpu_ram_efficient_loading") == "true",
    )


def _value(name: str) -> str:
    return os.environ.get(f"FSDP_{name.upper().replace('_LAYER_', '_')}", "")


def _strategy() -> tuple[bool, str]:
    """Return whether to reshard after the forward pass, and what the shards span.

    Either of two options may name a strategy, by word or by number.
    """
    known = _STRATEGIES | {str(number): value for number, value in enumerate(_STRATEGIES.values(), 1)}
    known |= {"": (True, "job"), "TRUE": (True, "job"), "FALSE": (False, "job")}
    chosen = []
    for name in ("reshard_after_forward", "sharding_strategy"):
        word = _value(name).upper().lstrip("_")
        if word not in known:
            raise UsageError(f"fsdp_{name} cannot be {word}. Give true, false, or one of {', '.join(_STRATEGIES)}.")
        chosen.append(known[word])
    reshards = all(wanted for wanted, _ in chosen)
    span = next((span for _, span in chosen if span != "job"), "job")
    return reshards, span


def _count_shards(usual: int, processes: int) -> int:
    if not launcher_uses("PARALLELISM_CONFIG"):
        shards = usual
    else:
        replicas = int(os.environ["PARALLELISM_CONFIG_DP_REPLICATE_SIZE"])
        shards = int(os.environ["PARALLELISM_CONFIG_DP_SHARD_SIZE"])
        if replicas * shards != processes:
            raise UsageError(
                f"parallelism_config asks for {replicas} replicas of {shards} shards, but the job has {processes} "
                "processes. Make dp_replicate_size times dp_shard_size that number."
            )
    if processes % shards:
        raise UsageError("HYBRID_SHARD needs the same number of processes on every machine.")
    return shards
