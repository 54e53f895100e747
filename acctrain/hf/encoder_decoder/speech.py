"""Define Whisper, a model that writes what is said in a window of sound."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoFeatureExtractor, AutoModelForSpeechSeq2Seq, AutoTokenizer, GenerationConfig
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from acctrain.errors import UsageError, first_few
from acctrain.files.prepared.records import Record
from acctrain.hf.encoder_decoder.frozen_encoder import encoder_states
from acctrain.hf.encoder_decoder.model import EncoderDecoder, generate_from
from acctrain.hf.loading import load
from acctrain.hf.packing.token_cap import token_cap

_LONGEST_PROMPT = 4
_PAUSE_SECONDS = 0.2
_OTHER_CODES = {"jv": "jw", "nb": "no", "fil": "tl"}  # Whisper has its own for these.


class Clip(NamedTuple):
    """A clip is an example of speech."""

    features: np.ndarray
    """These are its log-mel frames, as (frames, bins). The last stands for the rest of the window."""
    key: int | None = None
    """This is equal for equal features. With it, a frozen encoder's states are kept."""
    target: np.ndarray | None = None


@dataclass(frozen=True, kw_only=True)
class SpeechModel(EncoderDecoder):
    """A speech model has a feature extractor too, and a prompt that names its language and its task."""

    extractor: Any
    settings: GenerationConfig
    """These are the model's own generation settings, with the language and the task once those are chosen."""

    kind = AutoModelForSpeechSeq2Seq

    @staticmethod
    def open(name: str) -> "SpeechModel":
        """Read a model's config, tokenizer and feature extractor, with the language and task that it was saved with."""
        config = load(AutoConfig, name)
        if config.model_type != "whisper":
            raise UsageError(f"{name} is a {config.model_type} model. Choose a Whisper, such as openai/whisper-tiny.")
        settings = load(GenerationConfig, name)
        if not hasattr(settings, "no_timestamps_token_id"):
            raise UsageError(f"{name} lacks Whisper's tokens in its generation_config.json. Copy its base model's.")
        model = SpeechModel(
            name=name,
            config=config,
            tokenizer=load(AutoTokenizer, name, clean_up_tokenization_spaces=False),  # It would only warn.
            prompt=(settings.decoder_start_token_id, settings.no_timestamps_token_id),
            max_target_length=config.max_target_positions,
            extractor=load(AutoFeatureExtractor, name),
            settings=settings,
        )
        return model.speaking(model.language, model.task) if model.language else model

    # The language

    @property
    def is_multilingual(self) -> bool:
        return bool(getattr(self.settings, "is_multilingual", True) and getattr(self.settings, "lang_to_id", None))

    @property
    def language(self) -> str | None:
        return getattr(self.settings, "language", None) if self.is_multilingual else "en"

    @property
    def task(self) -> str:
        return getattr(self.settings, "task", None) or "transcribe"

    @staticmethod
    def language_code(language: str) -> str:
        """Return Whisper's spelling of a language's code or English name, without a region such as that of pt-BR."""
        name = language.strip("<|> ").lower()
        code = name.replace("_", "-").partition("-")[0]
        return TO_LANGUAGE_CODE.get(name) or _OTHER_CODES.get(code, code)

    def speaking(self, language: str, task: str) -> "SpeechModel":
        """Return this model with the prompt for speech in a language, which it is to transcribe or to translate."""
        code = self.language_code(language)
        if not self.is_multilingual:
            if (code, task) != ("en", "transcribe"):
                raise UsageError(f"{self.name} only transcribes English. Choose one such as openai/whisper-tiny.")
            return self
        settings = deepcopy(self.settings)
        if f"<|{code}|>" not in settings.lang_to_id:
            known = first_few((token.strip("<|>") for token in settings.lang_to_id), 100)
            raise UsageError(
                f"{self.name} lacks the language {language!r}. Give --recipe.language the nearest: {known}."
            )
        settings.language = code
        settings.task = task
        tokens = settings.lang_to_id[f"<|{code}|>"], settings.task_to_id[task]
        return replace(self, settings=settings, prompt=(self.prompt[0], *tokens, self.prompt[-1]))

    def writing(self, tokens: set[int]) -> "SpeechModel":
        """Return this model, free to write these tokens.

        Whisper is saved with a ban on quotes and brackets, and on a first token that is a space, as Chinese has.
        """
        settings = deepcopy(self.settings)
        allowed = tokens - {self.tokenizer.eos_token_id}
        for name in ("suppress_tokens", "begin_suppress_tokens"):
            setattr(settings, name, [token for token in getattr(settings, name) or () if token not in allowed] or None)
        return replace(self, settings=settings)

    # From sound to batches

    @property
    def rate(self) -> int:
        return self.extractor.sampling_rate

    @property
    def seconds(self) -> float:
        """Return how long the model's window is."""
        return self.extractor.n_samples / self.rate

    def features(self, samples: np.ndarray) -> np.ndarray:
        """Return the features of a `Clip`. All frames of the silence that fills the window are equal, so it has one."""
        extractor = self.extractor
        length = min(len(samples) + extractor.n_fft + 2 * extractor.hop_length, extractor.n_samples)
        features = extractor(samples, sampling_rate=self.rate, max_length=length, return_tensors="np").input_features
        return np.ascontiguousarray(features[0].T, np.float32)

    def windows(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """Yield a whole recording in pieces that fit, each cut at the quietest moment of its window's last third."""
        size = self.extractor.n_samples
        pause = int(_PAUSE_SECONDS * self.rate)
        while len(samples) > size:
            start = 2 * size // 3
            energy = np.square(samples[start:size], dtype=np.float64).cumsum()
            cut = start + pause // 2 + int((energy[pause:] - energy[:-pause]).argmin())
            yield samples[:cut]
            samples = samples[cut:]
        yield samples

    def tokenize(self, transcript: str) -> list[int]:
        """Return a transcript's tokens, with the one that ends it. Whisper has learnt to begin with a space."""
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return [*self.tokenizer(f" {transcript}", **options)["input_ids"], self.tokenizer.eos_token_id]

    def preprocessing_digest(self) -> int:
        """Return a number that changes whenever a clip would get other features or tokens."""
        names = ("feature_size", "sampling_rate", "hop_length", "n_fft", "n_samples")
        room = self.max_target_length - len(self.prompt)
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return Record.digest_of([getattr(self.extractor, name) for name in names], vocabulary, room)

    def collate(self, clips: list[Clip]) -> dict[str, Any]:
        features = np.empty((len(clips), self.extractor.feature_size, self.extractor.nb_max_frames), np.float32)
        for row, clip in zip(features, clips, strict=True):
            row[:, : len(clip.features)] = clip.features.T
            row[:, len(clip.features) :] = clip.features[-1][:, None]
        batch = {"inputs": {"input_features": torch.from_numpy(features)}, "keys": [clip.key for clip in clips]}
        targets: Sequence[Any] = [clip.target for clip in clips]
        return batch if targets[0] is None else batch | self.collate_targets(targets)

    def token_count(self, clip: Clip) -> int:
        """Return a clip's length, as `Data(length=...)` takes it. The encoder always has a whole window to read."""
        return self.config.max_source_positions

    def token_cap(self, clips_on_cpu: int) -> int:
        """Return the most tokens for one forward pass, as `Data(max_tokens=...)` takes it."""
        return token_cap(self.config, usual=clips_on_cpu * self.config.max_source_positions)

    # The model

    def encode(self, model: Any, batch: dict[str, Any]) -> Tensor:
        return encoder_states(model.get_encoder(), batch["inputs"]["input_features"], batch["keys"])

    def generation_config(self, model: Any) -> GenerationConfig:
        settings = deepcopy(self.settings)
        # A pipeline would search with five beams, and the older list of forced tokens would overrule the language.
        settings.update(
            num_beams=1, forced_decoder_ids=None, return_timestamps=False, max_length=self.max_target_length
        )
        return settings

    def write(self, model: Any, states: Tensor, batch: dict[str, Any], limit: int) -> list[list[int]]:
        # Without the first, a timestamp among the tokens would have the rest of the window encoded again.
        options: dict[str, Any] = {"force_unique_generate_call": True, "return_timestamps": False}
        if self.is_multilingual:
            options |= {"language": self.language, "task": self.task}
            limit = min(limit, self.max_target_length - _LONGEST_PROMPT)  # A language that is unset is detected.
        return generate_from(model, states, None, max_new_tokens=limit, **options).tolist()

    def save(self, model: Any, path: Path) -> None:
        super().save(model, path)
        self.extractor.save_pretrained(path)
