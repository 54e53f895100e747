"""Which floating-point format a run computes in."""

import logging

import torch

from acctrain.errors import UsageError

logger = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(setting: str | None, launcher_setting: str, device: torch.device) -> str:
    precision = setting or {"no": "fp32"}.get(launcher_setting, launcher_setting)
    if precision == "auto":
        return "bf16" if has_native_bf16(device) else "fp32"
    if precision not in DTYPES:
        raise UsageError(f"Accelerate's mixed_precision {precision} is not supported. Set precision to bf16 or fp16.")
    if precision == "fp16" and device.type == "cpu":
        logger.warning("fp16 is very slow on most CPUs. Try precision auto.")
    return precision


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False
