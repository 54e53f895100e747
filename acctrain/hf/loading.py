"""Loading Hugging Face models and their preprocessors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, is_initialized
from safetensors import SafetensorError

from acctrain import UsageError
from acctrain.errors import first_line
from acctrain.patching import replaced
from acctrain.hf.stored import reading_lazily


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and its report on the new head, which every process would print."""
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
    """`kind.from_pretrained`, with one clear error for a name that leads nowhere or to the wrong sort of model."""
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


def head_for(names: Sequence[str]) -> dict[str, Any]:
    """The options of `load_pretrained` for a classifier with these outputs, whatever head the model came with."""
    numbers = {name: number for number, name in enumerate(names)}
    return {"id2label": dict(enumerate(names)), "label2id": numbers, "ignore_mismatched_sizes": True}


def load_pretrained(kind: Any, name: str, *, lazily: bool = False, **options: Any) -> Any:
    """The model with fp32 weights, whatever they were saved in. Loaded `lazily`, they are still `stored`."""
    with reading_lazily() if lazily else nullcontext() as adopt:
        # transformers would fetch a GPU's kernels from the Hub at the first evaluation, and train on with those.
        model, report = load(kind, name, dtype=torch.float32, use_kernels=False, output_loading_info=True, **options)
    # transformers fills in what it cannot load with random numbers. Only a classifier's own layers may start so.
    unloaded = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    unloaded = {key for key in unloaded if "pooler" not in key.split(".")}
    if "id2label" in options:
        unloaded = {key for key in unloaded if key.startswith(f"{model.base_model_prefix}.")}
    if unloaded:
        raise UsageError(
            f"The model {name!r} lacks {len(unloaded)} of the weights that this task needs, such as {min(unloaded)}. "
            "Choose a model made for the task. If you saved this one, unwrap it from DDP and torch.compile first."
        )
    if adopt:
        adopt(model)
    return model.train()


@contextmanager
def fp32_for_evaluation(device: torch.device, *, training: bool) -> Iterator[None]:
    """Turn autocast off for evaluation, so that the scores are those that the export gives when loaded plainly.

    Where training is in 16 bits, a GPU multiplies in TF32, which is faster and keeps 3 more bits than bf16.
    """
    is_narrow = torch.is_autocast_enabled(device.type)
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=training and is_narrow))
        if is_narrow and not training and device.type != "cpu":
            # torch's compiler reads the older switch, which raises once the newer one has been set, as a user may have.
            with suppress(RuntimeError):
                stack.enter_context(replaced(torch.backends.cuda.matmul, "allow_tf32", True))
        yield
