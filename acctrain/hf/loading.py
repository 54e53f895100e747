"""This module loads Hugging Face models and their preprocessors."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, is_initialized
from accelerate.utils import parse_flag_from_env
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from acctrain import UsageError
from acctrain.errors import first_line, require
from acctrain.hf.stored import reading_lazily
from acctrain.update.precision import has_native_bf16

_WEIGHTS_SHARE = 0.6  # Weights may take this share of a GPU's free memory. Generation needs the rest.


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and its report on a new head, which every process would print."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous)


def load(kind: Any, name: str, **options: Any) -> Any:
    """Call `kind.from_pretrained`, with one clear error for a name that leads nowhere or to the wrong sort of model."""
    folder = Path(os.path.expanduser(name))
    try:
        with quietly():
            # An exported adapter records this name, and must find its base from any working folder.
            return kind.from_pretrained(str(folder.absolute()) if folder.is_dir() else name, **options)
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"Cannot load the model {name!r}. Give the name of a Hugging Face model for this task, or a folder "
            f"written by save_pretrained. transformers says: {first_line(error)}"
        ) from error


def training_device() -> torch.device:
    """Return the device that this process trains on. In the fork that `check` makes, that is the CPU."""
    has_device = is_initialized() and torch.accelerator.is_available()
    return AcceleratorState().device if has_device else torch.device("cpu")


def is_quantized(config: Any) -> bool:
    return any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))


def quantization_of(model: Any) -> str | None:
    """Return the method by which a loaded model is quantized. transformers dequantizes some as it loads them."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer.quantization_config.quant_method if quantizer else None


def pretrained_within(model: nn.Module) -> PreTrainedModel | None:
    """Return the outermost transformers model, whatever wraps it."""
    return next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)


def load_pretrained(
    kind: Any, name: str, *, lazily: bool = False, labels: Sequence[str] | None = None, **options: Any
) -> Any:
    """Load a model with fp32 weights, whatever they were saved in. If `lazily`, they stay in their files for now.

    With `labels`, it is a classifier with those outputs, whatever output layer it came with.
    """
    if labels is not None:
        numbers = {label: number for number, label in enumerate(labels)}
        options |= {"id2label": dict(enumerate(labels)), "label2id": numbers, "ignore_mismatched_sizes": True}
    with reading_lazily() if lazily else nullcontext() as attach_sources:
        # transformers would fetch a GPU's kernels from the Hub at the first evaluation, and train on with those.
        model, report = load(kind, name, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options)
    # transformers fills in what it cannot load with random numbers. Only a classifier's own layers may start so.
    unloaded = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    unloaded = {key for key in unloaded if "pooler" not in key.split(".")}
    if labels is not None:
        unloaded = {key for key in unloaded if key.startswith(f"{model.base_model_prefix}.")}
    if unloaded:
        raise UsageError(
            f"The model {name!r} lacks {len(unloaded)} of the weights that this task needs, such as {min(unloaded)}. "
            "Choose a model made for the task. If you saved this one, unwrap it from DDP and torch.compile first."
        )
    if attach_sources:
        attach_sources(model)
    return model.train()


def load_exported(kind: Any, model_dir: Path, **options: Any) -> Any:
    """Load an export for inference, on the accelerator if there is one."""
    if (model_dir / "adapter_config.json").is_file():
        require("peft", "lora")
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU")
    device = None if on_cpu else torch.accelerator.current_accelerator(check_available=True)
    dtype: torch.dtype | str = torch.float32
    if device and kind is AutoModelForCausalLM:
        dtype = _widest_type_that_fits(model_dir, device)
    model = load(kind, str(model_dir), use_kernels=False, **{"dtype": dtype} | options)
    return model.to(device or "cpu").eval()


def _widest_type_that_fits(model_dir: Path, device: torch.device) -> torch.dtype | str:
    """Choose fp32, in which the run was scored, unless a language model is too large for the GPU that way."""
    weights = 0
    for path in model_dir.glob("model*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:  # Loading will say what is wrong.
            weights += sum(math.prod(file.get_slice(name).get_shape()) for name in list(file.keys()))
    if not weights or device.type == "mps":  # An adapter's base is elsewhere, and MPS does not report free memory.
        return "auto"
    if weights * torch.float32.itemsize <= _WEIGHTS_SHARE * torch.accelerator.get_memory_info(device)[0]:
        return torch.float32
    return torch.bfloat16 if has_native_bf16(device) else torch.float16
