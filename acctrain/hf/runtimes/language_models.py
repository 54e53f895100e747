"""Write a fine-tuned language model for llama.cpp, and check what any of its exports holds beside the weights."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import GenerationConfig

from acctrain.errors import RunFailed, UsageError
from acctrain.hf.exporting.exported import save_model
from acctrain.hf.generation.scoring import sampled_places
from acctrain.hf.language_model import LanguageModel
from acctrain.hf.loading import is_quantized, load, quantization_of, training_device
from acctrain.hf.lora import adapters
from acctrain.hf.runtimes.gguf_files import GGUF_FILE, refuse_other_family, save_gguf
from acctrain.hf.runtimes.gguf_vocabulary import Vocabulary
from acctrain.hf.runtimes.llama_cpp import check_gguf
from acctrain.hf.runtimes.modelfile import modelfile
from acctrain.memory import format_bytes, free_bytes

logger = logging.getLogger(__name__)

_CHECKED_ANSWERS = 16
_COPY_BYTES_A_WEIGHT = 5  # fp32, and a margin for the passes


@dataclass(frozen=True)
class LanguageModelExports:
    """These are the steps of `Recipe.export_as` and `Recipe.check_export` for a language model."""

    language_model: LanguageModel

    def save_gguf(self, model: Any, path: Path, *, quantize: str | None) -> None:
        """Write `model.gguf` for llama.cpp, and the `Modelfile` with which Ollama takes it."""
        config = adapters.base_of(model).config
        responder = self.language_model.responder(model)
        refuse_other_family(config)
        if is_quantized(config) and quantization_of(adapters.base_of(model)) not in (None, "bitsandbytes"):
            raise UsageError("The model is quantized in a way that GGUF cannot hold. Use --format adapter.")
        text = modelfile(responder, GGUF_FILE, adds_bos=Vocabulary(responder, config.vocab_size).adds_bos)
        with TemporaryDirectory(dir=path) as merged:
            save_model(model, Path(merged))
            save_gguf(Path(merged), config, responder, path, quantize=quantize)
        (path / "Modelfile").write_text(text, encoding="utf-8")

    def check_gguf(
        self, model: Any, path: Path, examples: Any, *, quantize: str | None
    ) -> dict[str, tuple[float, float]]:
        """Run the file in llama.cpp on some of a dataset's `Example`s, as `Recipe.check_export` asks."""
        chosen = [examples[place] for place in sampled_places(len(examples), _CHECKED_ANSWERS)]
        return check_gguf(path / GGUF_FILE, model, self.language_model.responder(model), chosen, quantize=quantize)

    def check_chat_files(self, model: Any, path: Path) -> None:
        """Raise `RunFailed` unless an export has the tokens, the template and the stop tokens of training."""
        text = self.language_model.text
        tokenizer = text.check_tokenizer(path)
        if self.language_model.is_chat and tokenizer.chat_template != text.tokenizer.chat_template:
            raise RunFailed("The export disagrees with the run: it has another chat template.")
        ends = load(GenerationConfig, str(path)).eos_token_id
        if not set(self.language_model.responder(model).ends) <= set(ends if isinstance(ends, list) else [ends]):
            raise RunFailed("The export disagrees with the run: it lacks a token that ends an answer.")

    def has_room_for_a_copy(self) -> bool:
        """Return whether the export can be loaded in fp32 beside the run's model, and warn if it cannot."""
        needed = _COPY_BYTES_A_WEIGHT * adapters.skeleton(self.language_model.text.config).num_parameters()
        device = training_device()
        on_device = math.inf if device.type in ("cpu", "mps") else torch.accelerator.get_memory_info(device)[0]
        has_room = needed <= min(free_bytes(), on_device)
        if not has_room:
            logger.warning("The export has not been run, since that takes %s more memory.", format_bytes(needed))
        return has_room
