"""Check that each process has a GPU of its own."""

import socket

import torch

from acctrain.errors import UsageError

_ON_CPUS = "set ACCELERATE_USE_CPU=true to train on the CPU"


def name_device(device: torch.device) -> tuple[str, str] | None:
    """Return the host name and the GPU's UUID. An index will not do, since a launcher may show each process one GPU."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device)
    properties = module.get_device_properties(device) if hasattr(module, "get_device_properties") else None
    uuid = getattr(properties, "uuid", None)
    return (socket.gethostname(), str(uuid)) if uuid else None


def refuse_shared_devices(ranks: list[tuple[str, str] | None]) -> None:
    named = [name for name in ranks if name]
    for machine in sorted({machine for machine, _ in named}):
        used = [device for host, device in named if host == machine]
        devices = len(set(used))
        if devices < len(used):
            noun = "GPUs" if devices > 1 else "GPU"
            raise UsageError(
                f"{len(used)} processes were started on {machine}, and they have {devices} {noun} "
                f"between them. Start one for each GPU (--processes {devices}), or {_ON_CPUS}."
            )


def refuse_several_on_apple_gpu(processes: int) -> None:
    device = torch.accelerator.current_accelerator()
    if processes > 1 and device and device.type == "mps":
        raise UsageError(f"An Apple GPU serves one process, and {processes} were started. Start one, or {_ON_CPUS}.")
