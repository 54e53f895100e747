"""Fine-tune Whisper to write down what is said."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import nn

from acctrain import Budget, RunFailed, hf
from acctrain.files import AudioTable, Encoder, Record, Request, Table
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.encoder_decoders import USUAL_HELD_OUT, EncoderDecoderMixin, EncoderDecoderReading
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.speech_recognition.fields import SpeechRecognitionFields
from acctrain.recipes.speech_recognition.predict import predict
from acctrain.recipes.speech_recognition.reading import (
    Clips,
    encode,
    speaker_groups,
    spoken_language,
    with_new_transcripts,
)

_ROWS_A_BLOCK = 64
_UNITS_A_PASS = 16 * 4 * 384  # On a CPU, the decoder of whisper-tiny takes 16 clips at once: layers times width.
_ENCODER_COST = 8  # A clip that goes through the encoder too keeps so many times the activations.


@dataclass(kw_only=True)
class SpeechRecognition(
    SpeechRecognitionFields, EncoderDecoderMixin[hf.SpeechModel], FileRecipe[EncoderDecoderReading[hf.SpeechModel]]
):
    """Fine-tune a Whisper model to transcribe recordings."""

    command_name = "speech-recognition"
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.05, "batch_size": 16}
    default_models = DefaultModels(
        "openai/whisper-tiny",
        candidates=(
            Candidate("openai/whisper-tiny", 38e6, cost=46e6),
            Candidate("openai/whisper-base", 73e6, cost=95e6, updates=100),
            Candidate("openai/whisper-small", 242e6, cost=380e6, updates=100),
        ),
    )
    kept_fields = ("language",)

    def before_budget(self, budget: Budget) -> None:
        if self.freeze_encoder:  # The candidates' costs are those of a first epoch with a frozen encoder.
            super().before_budget(budget)

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, AudioTable.KNOWN, AudioTable.open)

    def find_columns(self, table: Table) -> Columns:
        return AudioTable.find_columns(table, given_columns(self, ["audio", "text"]))

    def read(self) -> EncoderDecoderReading[hf.SpeechModel]:
        sources = Sources.open(self)
        files = [AudioTable(*file) for file in sources.files]
        self.choose_model()
        model = hf.SpeechModel.open(self.model)
        if not (self.scored and model.language):  # An export is scored with its own prompt.
            self.language = self.language or spoken_language(files[0], self.task, model.language)
            model = model.speaking(self.language, self.task)
        for file in files:
            file.stamp()

        def make_encoder(table: Table, columns: Columns) -> Encoder:
            function = partial(encode, audio=AudioTable(table, columns), model=model)
            return Encoder(function, block_rows=_ROWS_A_BLOCK, bytes_a_character=500)

        records = sources.encode(make_encoder, [self.command_name, model.preprocessing_digest()])
        examples = sources.split(records, partial(held_out_rows, self, usual=USUAL_HELD_OUT), group=speaker_groups)
        train = examples.train
        if examples.eval and len(records) == 1 and sources.holds_out and self.hold_out == "auto":
            examples = replace(examples, eval=with_new_transcripts(examples.eval, train))
        transcripts = [train.records.label(row) for row in train.rows]
        model = model.writing({token for row in train.rows for token in train.records[row][0].tolist()})
        scorer = None
        if held_out := examples.eval:
            scorer = hf.TranscriptScorer([held_out.records.label(row) for row in held_out.rows])
        # The fingerprint is by content, so that the recordings can be moved. The table's own has their times.
        content = hashlib.sha256(train.digests.tobytes() + "\n".join(transcripts).encode(errors="replace")).hexdigest()
        units = model.config.decoder_layers * model.width * (1 if self.freeze_encoder else _ENCODER_COST)
        prompt = model.tokenizer.decode(list(model.prompt))
        data = sources.as_data(
            examples,
            partial(Clips, bins=model.extractor.feature_size),
            collate=model.collate,
            length=model.token_count,
            packed=True,
            max_tokens=model.token_cap(max(_UNITS_A_PASS // units, 1)),
            fingerprint=f"{Record.digest_of(content, model.prompt, sources.meaning(examples)):016x}",
            example=f"{train.records.text(train.rows[0])} -> {prompt}[[{transcripts[0]}]]",
        )
        base_files = hf.BaseFiles.of(self.model)
        return EncoderDecoderReading(examples=examples, data=data, base_files=base_files, model=model, scorer=scorer)

    def fitted_settings(self) -> dict[str, Any]:
        reading = self.reading
        epochs = min(10, max(3, math.ceil(300 * 16 / len(reading.examples.train))))
        lr = 1e-3 if self.lora_rank else 5e-5 * min(1, 384 / reading.model.width) ** 2
        metric = reading.scorer.main_metric if reading.scorer else "wer"
        return {"epochs": epochs, "lr": lr, "best_metric": f"min:eval/{metric}"}

    def describe(self) -> Mapping[str, Any]:
        train = self.reading.examples.train
        speakers = np.unique(train.records.keys("related")[train.rows])
        return {"language": self.language, "speakers": int(np.count_nonzero(speakers)), **super().describe()}

    def shown(self, place: int) -> dict[str, Any]:
        split = self.reading.data.eval.split
        return {"file": split.records.text(split.rows[place]), "transcript": split.records.label(split.rows[place])}

    # The model

    def load_model(self) -> nn.Module:
        model = self.reading.model.load_lazily()
        if self.freeze_encoder:
            model.get_encoder().requires_grad_(False)
        if self.lora_rank:
            self.reading.model.add_lora(model, self.lora_rank)
        return model

    def memory_savers(self) -> list[dict[str, Any]]:
        return [{"freeze_encoder": True}, {"lora_rank": self.lora_rank or 16}]

    def export(self, model: Any, path: Path) -> None:
        self.reading.model.save(model, path)
        self.finish_export(path)

    def check_inputs(self, model: Any, path: Path) -> None:
        own = self.reading.model
        export = hf.SpeechModel.open(str(path))
        if (export.preprocessing_digest(), export.prompt) != (own.preprocessing_digest(), own.prompt):
            raise RunFailed("The export disagrees with the run: it has other features, tokens or another language.")

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        return {"columns": {}} if hf.architecture_of(model_dir) == "WhisperForConditionalGeneration" else None
