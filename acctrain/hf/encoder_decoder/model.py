"""Define what all encoder-decoder models share: their targets, their loss, their adapters and their generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from torch import Tensor, nn
from transformers import StoppingCriteria, StoppingCriteriaList
from transformers.modeling_outputs import BaseModelOutput

from acctrain.deadline.lockstep import should_stop
from acctrain.hf.exporting.exported import save_model
from acctrain.hf.exporting.portable import save_tokenizer
from acctrain.hf.generation.decoding import USUAL_NEW_TOKENS, is_sharded
from acctrain.hf.loading import load_exported, load_pretrained, quietly
from acctrain.hf.lora.adapters import add_lora
from acctrain.hf.packing.fitting import fit_out_padded
from acctrain.hf.packing.linear import use_faster_products
from acctrain.hf.packing.stream import take_rows
from acctrain.metrics import Gather, Mean
from acctrain.weights import evaluating

_WIDTH_STEP = 8  # A CPU compiles a kernel for each new shape of matrix product.


def padded(rows: Sequence[np.ndarray], filler: int, most: int) -> tuple[Tensor, Tensor]:
    """Return the rows as one tensor that is at most `most` wide, and a mask of their own tokens."""
    lengths = np.array([len(row) for row in rows])
    width = max(min(lengths.max() + -lengths.max() % _WIDTH_STEP, most), lengths.max())
    mask = np.arange(width) < lengths[:, None]
    ids = np.full(mask.shape, filler, np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids), torch.from_numpy(mask)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoder:
    """An encoder-decoder model has a config and a tokenizer before its weights are loaded.

    A subclass says what its encoder takes, as a batch's `inputs`.
    """

    name: str
    config: Any
    tokenizer: Any
    prompt: tuple[int, ...]
    """The decoder is given these tokens, such as a language's, and writes the target after them."""
    max_target_length: int
    """The decoder takes at most this many tokens, with its prompt."""

    kind: ClassVar[Any]
    """This class loads the model."""

    @property
    def width(self) -> int:
        return getattr(self.config, "hidden_size", 1024)

    def collate_targets(self, targets: Sequence[np.ndarray]) -> dict[str, Any]:
        """Return the decoder's inputs, and where among them each token of the targets is predicted."""
        rows = [np.concatenate([self.prompt, target[:-1]]) for target in targets]
        ids, mask = padded(rows, self.tokenizer.pad_token_id, self.max_target_length)
        is_scored = mask & (torch.arange(mask.shape[1]) >= len(self.prompt) - 1)
        return {
            "decoder_inputs": {"decoder_input_ids": ids, "decoder_attention_mask": mask.long()},
            "scored": is_scored.flatten().nonzero()[:, 0],
            "targets": torch.from_numpy(np.concatenate(targets).astype(np.int64)),
            "counts": is_scored.sum(1),
        }

    # The weights

    def load_lazily(self) -> Any:
        """Return the model for training, with its pretrained weights still in their files."""
        model = fit_out_padded(load_pretrained(self.kind, self.name, lazily=True))
        model.generation_config = self.generation_config(model)
        # Marian's table of positions is loaded as a parameter that trains, but is made anew and never saved.
        for name, parameter in model.named_parameters():
            if name in (model._keys_to_ignore_on_save or ()):
                parameter.requires_grad_(False)
        return model

    def generation_config(self, model: Any) -> Any:
        """Return the settings with which the run generates, and its export too."""
        raise NotImplementedError

    @staticmethod
    def add_lora(model: Any, rank: int) -> None:
        """Freeze the model, and put adapters into those linear layers of its blocks that were to be trained."""
        head = model.get_output_embeddings()
        linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
        targets = [name for name, layer in linear.items() if layer.weight.requires_grad and layer is not head]
        add_lora(model, rank, targets=targets)

    def load_export(self, path: Path) -> Any:
        """Load an export plainly, in evaluation mode."""
        return load_exported(self.kind, path)

    def save(self, model: Any, path: Path) -> None:
        """Write the model, with any adapters merged in, and the tokenizer."""
        save_model(model, path)
        if self.tokenizer.is_fast:
            save_tokenizer(self.tokenizer, path)
        else:  # Marian's and M2M100's are SentencePiece's own.
            self.tokenizer.save_pretrained(path)

    # Passes

    def encode(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Return the encoder's states for a batch."""
        return model.get_encoder()(**batch["inputs"]).last_hidden_state

    def scores(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the `loss` of a batch's targets. An evaluation also gets the text that is `generated` for each."""
        if model.training:
            losses = _token_losses(model, self.encode(model, batch), batch)
            return {"loss": Mean(losses.sum(), len(losses))}
        with _inferring(model):
            states = self.encode(model, batch)
            losses = _token_losses(model, states, batch)
            texts = [text for text, _ in self._generate(model, states, batch, None)]
        ids = batch["decoder_inputs"]["decoder_input_ids"]
        totals = losses.new_zeros(ids.numel()).index_copy(0, batch["scored"], losses).view_as(ids).sum(1)
        return {"loss": Mean.of(totals, batch["counts"]), "generated": Gather(texts)}

    def generate(self, model: Any, batch: dict[str, Any], max_new_tokens: int | None = None) -> list[tuple[str, bool]]:
        """Return each example's text as the model's own `generate` writes it, and whether the limit has cut it off."""
        batch = send_to_device(batch, model.device)
        with _inferring(model):
            return self._generate(model, self.encode(model, batch), batch, max_new_tokens)

    def _generate(
        self, model: Any, states: Tensor, batch: dict[str, Any], max_new_tokens: int | None
    ) -> list[tuple[str, bool]]:
        settings = model.generation_config
        limit = max_new_tokens or settings.max_new_tokens
        if not limit:  # Without any limit, transformers would stop at 20 tokens.
            limit = settings.max_length - len(self.prompt) if settings.max_length else USUAL_NEW_TOKENS
        with quietly():
            sequences = self.write(model, states, batch, min(limit, self.max_target_length - len(self.prompt)))
        texts = self.tokenizer.batch_decode(sequences, skip_special_tokens=True)
        is_cut = [self.tokenizer.eos_token_id not in ids[len(self.prompt) :] for ids in sequences]
        return list(zip(map(str.strip, texts), is_cut, strict=True))

    def write(self, model: Any, states: Tensor, batch: dict[str, Any], limit: int) -> list[list[int]]:
        """Return each example's prompt with up to `limit` more tokens, whatever prompt the model was saved with."""
        raise NotImplementedError


def generate_from(model: Any, states: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Call a model's `generate` on its encoder's states, for its likeliest texts."""
    if sharded := is_sharded(model):
        options["stopping_criteria"] = StoppingCriteriaList([_Overdue()])
    return model.generate(**_given(states, mask), **options, do_sample=False, synced_gpus=sharded)


class _Overdue(StoppingCriteria):
    """Ends this rank's texts when time is up. `synced_gpus` keeps the rank in the passes until all have ended."""

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return torch.full((len(input_ids),), should_stop(), device=input_ids.device)


def _token_losses(model: Any, states: Tensor, batch: dict[str, Any]) -> Tensor:
    """Return the loss of each token of the targets. No other position gets logits."""

    def only_scored(head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return take_rows(args[0].flatten(0, 1), batch["scored"])[None]

    given = _given(states, batch["inputs"].get("attention_mask"))
    with model.get_output_embeddings().register_forward_pre_hook(only_scored):
        logits = model(**given, **batch["decoder_inputs"], use_cache=False).logits
    return F.cross_entropy(logits.squeeze(0).float(), batch["targets"], reduction="none")


@contextmanager
def _inferring(model: Any) -> Iterator[None]:
    """Compute without gradients, and uncompiled, since each step of generation has other shapes."""
    use_faster_products(model)  # An export is loaded plainly.
    with evaluating(model), torch.compiler.set_stance("force_eager"):
        yield


def _given(states: Tensor, mask: Tensor | None) -> dict[str, Any]:
    """Return what the decoder gets of the encoder. It is made anew each time, since a beam search edits it."""
    masks = {} if mask is None else {"attention_mask": mask}
    return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), **masks}
