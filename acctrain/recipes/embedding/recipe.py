"""The `embedding` recipe."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from acctrain import Gather, Mean, TrainConfig, UsageError, WholeBatch
from acctrain.files import Table
from acctrain.files.prepared.encoding import Encoder
from acctrain.files.prepared.groups import find_groups
from acctrain.hf.heads import is_classifier
from acctrain.hf.loading import fp32_for_evaluation, is_quantized
from acctrain.files.prepared.records import Records
from acctrain.files.prepared.splits import Split
from acctrain.files.roles.classes import Merge, number_classes
from acctrain.recipes.text.base import TextRecipe
from acctrain.hf.packing.batches import Collator
from acctrain.files.roles.columns import Columns
from acctrain.hf.text_model import SENTENCE_ENCODERS, context_length, layers_times_width, load_for_training
from acctrain.hf.packing.token_cap import token_cap
from acctrain.recipes.embedding.checks import check_labelled, check_pairs
from acctrain.recipes.embedding.columns import KNOWN, find_columns
from acctrain.recipes.embedding.encoder import add_head, auto_class, embed, lower_case, save_encoder
from acctrain.recipes.embedding.examples import (
    Classmates,
    Pairs,
    TextCollator,
    anchors_of,
    distinct_matches,
    matches,
    text_collator,
    token_count,
)
from acctrain.recipes.embedding.layout import read_layout
from acctrain.recipes.embedding.losses import LabelLoss, PairLoss
from acctrain.recipes.embedding.predict import predict
from acctrain.recipes.embedding.prompts import unpooled_tokens, with_prompts
from acctrain.recipes.embedding.reading import Reader, has_longer_texts
from acctrain.recipes.embedding.search import LabelSearch, PairSearch

log = logging.getLogger(__name__)

_FEWEST_ANCHORS = 20  # for whole anchors to be held out
_UNITS_A_PASS = 40e6  # tokens times width times layers, which is about 2.5 GB of activations


@dataclass(kw_only=True)
class Embedding(TextRecipe):
    """Fine-tune a Hugging Face model to give texts that belong together like vectors, for search and matching."""

    model: str = "auto"
    """A sentence-transformers model or a plain encoder. auto is all-MiniLM-L6-v2, or a multilingual one."""
    anchor_column: str | int | None = None
    """The column with a pair's query: a name, a position from 1, a path such as post.body, or '{title}: {body}'."""
    positive_column: str | int | None = None
    """The column with the text that the query should find, or with a list of them."""
    negative_column: str | int | None = None
    """The columns with texts, or lists of texts, that it should not find, joined by commas; or none."""
    text_column: str | int | None = None
    """In place of pairs, the column with a labelled text."""
    label_column: str | int | None = None
    """The column with a text's label, or with 1 or 0 for whether a pair belongs together; or none."""
    merge_labels: Merge = "auto"
    """auto makes one class of Card and card, and of 1 and 1.0. true merges only the first, and numbers also 01."""
    query_prompt: str | None = None
    """What goes before each anchor or labelled text. Unset, the model's own."""
    document_prompt: str | None = None
    """What goes before each positive and negative. Unset, the model's own."""
    max_negatives: int = 16
    """The most negatives of a pair's own. Later ones are left out."""
    scale: float = 20.0
    """What the loss multiplies cosines by: the inverse of its temperature."""

    command_name = "embedding"
    trusted_loss = True
    _TASK = "embedding"
    _KNOWN_COLUMNS = KNOWN
    _USUAL_SETTINGS: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    _USUAL_LENGTH = 512
    _USUAL_HELD_OUT = 1000
    _DEFAULT_MODELS = SENTENCE_ENCODERS
    _KEPT_FIELDS = (*TextRecipe._KEPT_FIELDS, "merge_labels")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_negatives < 0:
            raise UsageError(f"--recipe.max_negatives is {self.max_negatives}. Give 0 or more.")
        if not 0 < self.scale <= 1000:
            raise UsageError(f"--recipe.scale is {self.scale}. Give a number above 0 and up to 1,000, such as 20.")

    def _stored_model(self) -> nn.Module:
        kind, packed = auto_class(self.model, self._config), self._collator().packed
        model = load_for_training(kind, self.model, packed=packed, lazily=not is_quantized(self._config))
        return add_head(model, self._layout)

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        if config.batch_size == 1 and self._slots == 2:
            raise UsageError("An example's negatives are the others in its batch, so batch_size must be 2 or more.")
        return super().build_optimizer(model, config)

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        with fp32_for_evaluation(batch["labels"].device, training=model.training):
            vectors = F.normalize(torch.cat([embed(model, part) for part in batch["parts"]]), dim=1)
        if not model.training:  # `summarize` has the loss, once it has the vectors of all candidates
            return {"loss": Mean(0.0, 0), "vectors": Gather(vectors)}
        slots = vectors.index_select(0, batch["slots"].flatten()).unflatten(0, batch["slots"].shape)
        return WholeBatch(self._contrast, slots, batch["identities"], batch["labels"])

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        return self._search.summarize(metrics["vectors"], self.scale)

    def export(self, model: Any, path: Path) -> None:
        save_encoder(model, path)
        self._layout.with_settings(similarity_fn_name="cosine").write(path, self._max_length)
        self._tokenizer.model_max_length = self._max_length
        self._export_tokenizer(path, {})

    _predict = staticmethod(predict)

    def describe(self) -> Mapping[str, Any]:
        facts = {"eval_examples": 0 if self._eval is None else len(self._eval), "pooling": self._layout.pooling}
        roles = ("query", "document") if self._paired else ("query",)
        facts["prompts"] = {role: prompt for role in roles if (prompt := self._layout.prompts.get(role))}
        if not self._paired:
            counts = np.bincount(self._train.labels).tolist()
            return facts | {"labels": dict(zip(self._names, counts, strict=False)), **super().describe()}
        pairs = distinct_matches(self._train).shape[1]
        facts["negatives"] = int((Pairs(self._train).sizes - 2).sum())
        return facts | {**super().describe(), "duplicates": len(self._train) - pairs}

    def _fitted_settings(self) -> dict[str, Any]:
        batch_size = 16 if len(self._train) < 500 else 32
        epochs = min(10, max(3 if len(self._train) < 100_000 else 1, math.ceil(300 * batch_size / len(self._train))))
        # Labels reshape the space to a fixed set of classes. A search has to keep more of what the model knew.
        lr = (1e-4 if self._paired else 3e-4) * min(1, 6 * 384 / layers_times_width(self._config))
        lr *= math.sqrt(batch_size / 32)
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": "max:eval/mrr"}

    def _shown_example(self) -> str:
        if not self._paired:
            example = self._train[0]
            return f"{self._tokenizer.decode(example.ids.tolist())} -> [[{self._names[example.label]}]]"
        anchor, positive, *negatives = (self._tokenizer.decode(one.ids.tolist()) for one in Pairs(self._train)[0].texts)
        return ", not ".join([f"{anchor} -> [[{positive}]]", *negatives])

    @property
    def _paired(self) -> bool:
        return "anchor" in self._columns

    def _open(self, source: str, split: str, **options: Any) -> Table:
        return super()._open(source, split, labelled=self.header, documents=None if self.header else False)

    def _find_columns(self, table: Table) -> Columns:
        roles = ("anchor", "positive", "negative", "text", "label")
        return find_columns(table, {role: getattr(self, f"{role}_column") for role in roles})

    def _check_columns(self, columns: list[Columns]) -> None:
        if ("anchor" in columns[0]) != ("anchor" in columns[-1]):
            raise UsageError(f"Only one of {self.train} and {self.eval} holds pairs. Give both the same columns.")
        if "text" in columns[0] and self.document_prompt is not None:
            raise UsageError("Labelled texts all get --recipe.query_prompt. Leave --recipe.document_prompt out.")

    def _load_tokenizer(self) -> None:
        super()._load_tokenizer()
        auto_class(self.model, self._config)  # it refuses what is no text encoder before the files are read
        layout = read_layout(self.model, self._config)
        if layout.is_plain and is_classifier(self._config) and not self._is_resumed:
            self._leave_the_classifier_out()
        self._layout = with_prompts(layout, self.query_prompt, self.document_prompt, paired=self._paired)
        self._prompts = self._layout.prompts.get("query", ""), self._layout.prompts.get("document", "")
        if layout.lowers_case:
            lower_case(self._tokenizer)
        if self.max_length is None and not layout.is_plain:
            own = layout.max_length or self._tokenizer.model_max_length
            self._max_length = min(own, context_length(self._config, self._tokenizer))
        if (measure := layout.settings.get("similarity_fn_name")) not in (None, "cosine"):
            log.warning("%s compares vectors by %s. It is trained and exported for the cosine.", self.model, measure)

    def _fit_length(self, files: list[tuple[Table, Columns]]) -> None:
        """Keep the length that the model was made for, unless the training data has longer texts."""
        if has_longer_texts(*files[0], self._tokenizer, self._max_length, self._prompts):
            super()._fit_length(files)
        else:
            self.max_length = self._max_length

    def _leave_the_classifier_out(self) -> None:
        if self._config.num_labels == 1:
            raise UsageError(
                f"{self.model} gives a text or a pair one score, as a reranker does, and has no vectors to tune. Train "
                "it with text-classification, on pairs with a label or a score. For vectors, choose a model such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        log.info("%s is a classifier. Its output layer is left out, and its tokens' states are pooled.", self.model)

    def _reading_options(self) -> list[Any]:
        return [self._prompts, self.max_negatives, self._layout.lowers_case]

    def _encoder(self, table: Table, columns: Columns) -> Encoder:
        if max(len(self._tokenizer(prompt)["input_ids"]) for prompt in self._prompts) >= self._max_length:
            raise UsageError(
                f"The prompt leaves no room for a text in {self._max_length} tokens. See --recipe.max_length."
            )
        return Encoder(Reader(table, columns, self._tokenizer, self._max_length, self.max_negatives, self._prompts))

    def _number_labels(self, tables: list[Table], columns: list[Columns]) -> list[np.ndarray]:
        self._names = list[str]()
        if self._paired:
            return super()._number_labels(tables, columns)
        classes = number_classes(
            [file.label_counts() for file in self._files], self.merge_labels, from_folders=tables[0].has_documents
        )
        self._names = classes.names
        return [file.label_codes(classes.numbers) for file in self._files]

    def _find_groups(self, records: Records) -> np.ndarray:
        """Join an anchor to the pairs that have it as their positive too, unless that chains most of the file."""
        related = records.keys("related")
        of_anchors = related * ~records.follows
        groups = find_groups(records, related * np.isin(related, of_anchors))
        return groups if 2 * np.bincount(groups).max() <= len(groups) else find_groups(records, of_anchors)

    def _split(self, whole: Split) -> tuple[Split, Split | None]:
        """All pairs of an anchor stay together, so that no held-out query has been trained on."""
        whole = anchors_of(whole)
        firsts = np.sort(np.unique(whole.digests, return_index=True)[1])
        if not self._paired or len(firsts) < _FEWEST_ANCHORS:
            return super()._split(whole)
        if (chosen := super()._split(whole.where(firsts))[1]) is None:
            return whole, None
        held = np.isin(whole.digests, chosen.digests)
        return whole.where(~held), whole.where(held)

    def _prepare(self) -> list[Any]:
        self._train, self._eval = anchors_of(self._train), self._eval and anchors_of(self._eval)
        self._contrast: PairLoss | LabelLoss
        if self._paired:
            check_pairs(self.train, self._train, self._eval)
            anchors, positives = matches(self._train)
            self._slots, self._contrast = int(Pairs(self._train).sizes.max()), PairLoss(anchors, positives, self.scale)
        else:
            check_labelled(self.train, self._train)
            self._slots, self._contrast = 2, LabelLoss(self.scale)
        return [self._names[: self._train.labels.max() + 1], self._layout.pooling, self._layout.pools_prompts]

    def _dataset(self, split: Split) -> Any:
        if split is self._train:
            return Pairs(split) if self._paired else Classmates(split)
        self._search = PairSearch(split) if self._paired else LabelSearch(split, self._train, self._names)
        return self._search

    def _batching(self) -> dict[str, Any]:
        query, document = (unpooled_tokens(self._layout, self._tokenizer, prompt) for prompt in self._prompts)
        collate = TextCollator(self._collator(), self._slots, (query, document))
        return super()._batching() | {"collate": collate, "length": token_count}

    def _lengths(self) -> np.ndarray:
        return self._train.records.lengths[np.append(self._train.rows, Pairs(self._train).candidates()[1])]

    def _collator(self) -> Collator:
        return text_collator(self._config, self._tokenizer)

    def _max_tokens(self) -> int:
        """A batch that is cut goes forward twice, which costs a CPU more than a long pass does."""
        tokens = _UNITS_A_PASS / layers_times_width(self._config)
        return token_cap(self._config, usual=max(2 ** math.floor(math.log2(tokens)), 512))
