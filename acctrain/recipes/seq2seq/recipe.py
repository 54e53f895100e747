"""Fine-tune an encoder-decoder model to translate or to summarise."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from torch import nn

from acctrain import Origin, RunFailed, hf
from acctrain.files import Encoder, Request, Split, Table, open_parallel, same_source
from acctrain.recipes.base import FileRecipe
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.default_models import Candidate, DefaultModels
from acctrain.recipes.common.encoder_decoders import USUAL_HELD_OUT, EncoderDecoderMixin, EncoderDecoderReading
from acctrain.recipes.common.examples import held_out_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.text import check_unused_columns, describe_lengths
from acctrain.recipes.seq2seq.columns import KNOWN, find_columns
from acctrain.recipes.seq2seq.fields import Seq2SeqFields
from acctrain.recipes.seq2seq.predict import MODEL_FIELDS, predict
from acctrain.recipes.seq2seq.reading import by_source, encode

logger = logging.getLogger(__name__)

_SPARE_ROOM = 1.5  # times the longest target


@dataclass(kw_only=True)
class Seq2Seq(
    Seq2SeqFields, EncoderDecoderMixin[hf.TextToTextModel], FileRecipe[EncoderDecoderReading[hf.TextToTextModel]]
):
    """Fine-tune a Hugging Face encoder-decoder model to write a target for a source, as a translation or a summary."""

    command_name = "seq2seq"
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.05, "batch_size": 16}
    default_models = DefaultModels(
        "google/flan-t5-small",
        candidates=(
            Candidate("google/flan-t5-small", 77e6, cost=370e6),
            Candidate("google/flan-t5-base", 248e6, cost=1100e6, updates=100),
        ),
    )
    kept_fields = ("prefix", "max_length", "max_new_tokens")
    noted_fields = MODEL_FIELDS

    # The data

    def before_init_from(self, origin: Origin) -> None:
        """Go on with the prefix that the weights have learnt, unless this run has other languages."""
        super().before_init_from(origin)
        earlier = origin.fields or Request.read_facts(origin.export_folder())
        if self.prefix is None and self.target_language in (None, earlier.get("target_language")):
            self.prefix = earlier.get("prefix")

    def with_eval_file(self, file: str, **reading: Any) -> Self:
        targets = self.eval_targets if same_source(self.eval, file) else None
        return super().with_eval_file(file, eval_targets=targets, **reading)

    def open_file(self, source: str, split: str) -> Table:
        targets = self.train_targets if source == self.train else self.eval_targets
        known = [*KNOWN, *filter(None, [self.source_language, self.target_language])]
        forms = {"targets": str(targets) if targets else True, "language": self.target_language}
        return open_source(self, source, split, known, open_parallel, **forms)

    def find_columns(self, table: Table) -> Columns:
        languages = {"source": self.source_language, "target": self.target_language}
        return find_columns(table, given_columns(self, languages), languages)

    def read(self) -> EncoderDecoderReading[hf.TextToTextModel]:
        sources = Sources.open(self)
        check_unused_columns(sources)
        self.choose_model()
        model = hf.TextToTextModel.open(self.model, **self._model_fields())
        if self.prefix is None and model.prefix:
            logger.info("Each source gets the model's prefix %r.", model.prefix)
        self.prefix = model.prefix
        self.max_length = model.max_length
        records = sources.encode(
            lambda _, columns: Encoder(partial(encode, columns=columns, model=model)),
            [self.command_name, self.model, model.tokenizer_digest()],
        )
        examples = sources.split(records, partial(held_out_rows, self, usual=USUAL_HELD_OUT))
        if self.max_new_tokens is None:
            self.max_new_tokens = math.ceil(_SPARE_ROOM * _target_lengths(examples.train).max())
        model = model.generating(beams=self.beams, max_new_tokens=self.max_new_tokens)
        scorer = eval_batch_size = None
        if examples.eval is not None:
            distinct, references = by_source(examples.eval)
            examples = replace(examples, eval=distinct)
            scorer = hf.TextScorer(references)
            longest = int(distinct.records.lengths[distinct.rows].max())
            eval_batch_size = model.generated_at_once(longest, int(_target_lengths(distinct).max()))
        data = sources.as_data(
            examples,
            collate=model.collate,
            length=hf.TextModel.token_count,
            max_tokens=model.token_cap(),
            eval_batch_size=eval_batch_size,
            fingerprint=sources.fingerprint(examples, [model.framing(), sorted(model.tokenizer.get_vocab().items())]),
            example=model.show(examples.train[0]),
        )
        base_files = hf.BaseFiles.of(self.model)
        return EncoderDecoderReading(examples=examples, data=data, base_files=base_files, model=model, scorer=scorer)

    def fitted_settings(self) -> dict[str, Any]:
        model = self.reading.model
        epochs = min(10, max(3, math.ceil(300 * 16 / len(self.reading.examples.train))))
        # T5's weights are some ten times as large as BART's, and so are the steps that move them as far.
        lr = (3e-4 if "t5" in model.config.model_type else 5e-5) * min(1, 768 / model.width)
        metric = "chrf" if self.target_language else "rouge_l"
        return {"epochs": epochs, "lr": 1e-3 if self.lora_rank else lr, "best_metric": f"max:eval/{metric}"}

    def describe(self) -> Mapping[str, Any]:
        examples = self.reading.examples
        lengths = describe_lengths(examples.lengths - _target_lengths(examples.train), self.reading.model.max_length)
        distinct = sum(len(set(targets)) for targets in by_source(examples.train)[1])
        return {**lengths, **super().describe(), "duplicates": len(examples.train) - distinct}

    def _model_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MODEL_FIELDS}

    def shown(self, place: int) -> dict[str, Any]:
        split = self.reading.data.eval
        return {"source": split.records.text(split.rows[place]), "target": split.records.label(split.rows[place])}

    # The model

    def load_model(self) -> nn.Module:
        model = self.reading.model.load_lazily()
        if self.lora_rank:
            self.reading.model.add_lora(model, self.lora_rank)
        return model

    def memory_savers(self) -> list[dict[str, Any]]:
        return [{"lora_rank": self.lora_rank or 16}]

    def export(self, model: Any, path: Path) -> None:
        self.reading.model.save(model, path)
        self.finish_export(path, **self._model_fields())

    def check_inputs(self, model: Any, path: Path) -> None:
        export = hf.TextToTextModel.open(str(path), **self._model_fields())
        if export.tokenizer_digest() != self.reading.model.tokenizer_digest():
            raise RunFailed("The export disagrees with the run: its tokenizer gives other tokens.")

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict(request)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        return {"columns": {}, "max_length": None} if hf.TextToTextModel.is_in(model_dir) else None


def _target_lengths(split: Split) -> np.ndarray:
    records = split.records
    return np.add.reduceat(records.all_marks(), records.lengths.cumsum() - records.lengths, dtype=np.int64)[split.rows]
