"""Which floating-point format a run computes in."""

import logging

import torch

from acctrain.errors import UsageError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(setting: str | None, launcher_setting: str, device: torch.device) -> str:
    """Return fp32, bf16 or fp16, by the run's setting or else by Accelerate's."""
    precision = setting or {"no": "fp32"}.get(launcher_setting, launcher_setting)
    if precision == "auto":
        if has_native_bf16(device):
            return "bf16"
        return "fp16" if has_fast_fp16(device) else "fp32"
    if precision not in DTYPES:
        raise UsageError(f"Accelerate's mixed_precision {precision} is not supported. Set precision to bf16 or fp16.")
    if precision == "fp16" and device.type == "cpu":
        logger.warning("fp16 is very slow on most CPUs. Try precision auto.")
    return precision


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the device computes in bf16 without emulating it."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
    return False


def has_fast_fp16(device: torch.device) -> bool:
    """Return whether the device has tensor cores, as a V100 and a T4 do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)
