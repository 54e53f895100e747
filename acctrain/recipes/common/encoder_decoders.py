"""These are the steps that the recipes for encoder-decoder models share, once their files are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from acctrain import Origin, UsageError, hf
from acctrain.files import Request
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.adapters import with_adapted_names
from acctrain.recipes.common.tasks.task import ROWS_SHOWN

USUAL_HELD_OUT = 100

_SAMPLES = 5

M = TypeVar("M", hf.TextToTextModel, hf.SpeechModel)


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderReading(Reading, Generic[M]):
    """This is the reading of a recipe that fine-tunes an encoder-decoder model."""

    model: M
    scorer: Any
    """This scores a text for each evaluation example, if there are any."""


if TYPE_CHECKING:
    _Host = FileRecipe[EncoderDecoderReading[M]]
else:
    _Host = Generic


class EncoderDecoderMixin(_Host[M]):
    """This mixin hands a file recipe's passes and exports over to its reading's model."""

    @property
    def tokenizer(self) -> Any:
        return self.reading.model.tokenizer

    def shown(self, place: int) -> dict[str, Any]:
        """Return the cells that show an evaluation example in the report: its input, and what is right."""
        raise NotImplementedError

    def fit_initial_weights(self, model: Any, tensors: dict[str, Any], origin: Origin) -> dict[str, Any]:
        return with_adapted_names(model, hf.StoredWeights(model).convert(tensors, origin), origin)

    def loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        return self.reading.model.scores(model, batch)

    def summarize(self, metrics: dict[str, Any]) -> dict[str, Any]:
        texts = metrics["generated"]
        scores, badness = self.reading.scorer(texts)
        worst = np.argsort(-badness, kind="stable")[: min(ROWS_SHOWN, np.count_nonzero(badness))]
        return scores | {"Worst mistakes": [self.shown(place) | {"generated": texts[place]} for place in worst]}

    def sample_answers(self, model: Any) -> list[dict[str, Any]]:
        examples = self.reading.data.eval
        places = np.unique(np.linspace(0, len(examples) - 1, _SAMPLES).astype(int)).tolist()
        answers = self.reading.model.generate(model, self.reading.model.collate([examples[one] for one in places]))
        return [self.shown(place) | {"answer": text} for place, (text, _) in zip(places, answers, strict=True)]

    def score_basis(self, metric: str) -> Mapping[str, Any]:
        vocabulary = self.tokenizer.get_vocab() if metric == "eval/loss" else None  # The others are of texts.
        return {**super().score_basis(metric), "vocabulary": vocabulary}

    def load_export(self, path: Path) -> Any:
        return self.reading.model.load_export(path)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        return PlainScoring(self.reading.model.collate, self.reading.model.scores)


def refuse_sampling(request: Request) -> None:
    if request.top_k or request.temperature or request.top_p != 1:
        raise UsageError("This model writes its likeliest text. Leave out --top-k, --temperature and --top-p.")
