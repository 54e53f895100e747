"""Fine-tune a model to embed texts, with a contrastive loss."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from acctrain import Gather, Mean, TrainConfig, UsageError, WholeBatch, hf
from acctrain.files import Classes, Encoder, Records, Request, Split, Table
from acctrain.recipes.base import FileRecipe, PlainScoring, Reading
from acctrain.recipes.common.aliases import Columns
from acctrain.recipes.common.conversion import export_onnx
from acctrain.recipes.common.examples import leading_rows
from acctrain.recipes.common.sources import Sources, given_columns, open_source
from acctrain.recipes.common.text import (
    SENTENCE_ENCODERS,
    check_unused_columns,
    describe_lengths,
    export_facts,
    open_text_model,
    plain_facts,
    tokenize,
)
from acctrain.recipes.embedding.checks import check_labelled, check_pairs
from acctrain.recipes.embedding.columns import KNOWN, find_columns
from acctrain.recipes.embedding.encoder import PaddedEncoder, add_pooler, auto_class, embed, lower_case, save_encoder
from acctrain.recipes.embedding.examples import (
    AnchorPairs,
    Classmates,
    TextCollator,
    distinct_matches,
    matches,
    token_count,
)
from acctrain.recipes.embedding.fields import EmbeddingFields
from acctrain.recipes.embedding.grades import GradeCorrelation, GradedPairs, GradeLoss, check_grades, is_graded
from acctrain.recipes.embedding.holding_out import anchor_groups, held_out_anchors
from acctrain.recipes.embedding.losses import LabelLoss, PairLoss
from acctrain.recipes.embedding.predict import predict
from acctrain.recipes.embedding.prompts import unpooled_tokens, with_prompts
from acctrain.recipes.embedding.reading import Reader, has_longer_texts
from acctrain.recipes.embedding.search import LabelSearch, PairSearch
from acctrain.recipes.embedding.sentence_config import SentenceConfig, read_sentence_config

logger = logging.getLogger(__name__)

_UNITS_A_PASS = 40e6  # tokens times width times layers, which is about 2.5 GB of activations


@dataclass(frozen=True, kw_only=True)
class MatchedTexts(Reading):
    """This is the reading of `embedding`: pairs, or texts that match by their labels."""

    text: hf.TextModel
    sentence_config: SentenceConfig
    contrast: PairLoss | LabelLoss | GradeLoss
    classes: list[str]
    """These are the names of the labels. Pairs have none."""

    @property
    def paired(self) -> bool:
        return "anchor" in self.examples.columns


@dataclass(kw_only=True)
class Embedding(EmbeddingFields, FileRecipe[MatchedTexts]):
    """Fine-tune a Hugging Face model to give texts that belong together like vectors, for search and matching."""

    command_name = "embedding"
    export_formats = ("onnx",)
    trusted_loss = True
    usual_settings: ClassVar[Mapping[str, Any]] = {"warmup": 0.06, "weight_decay": 0.01}
    default_models = SENTENCE_ENCODERS
    kept_fields = ("max_length", "long_texts", "merge_labels")

    @property
    def tokenizer(self) -> Any:
        return self.reading.text.tokenizer

    # The data

    def open_file(self, source: str, split: str) -> Table:
        return open_source(self, source, split, KNOWN, labelled=self.header, documents=None if self.header else False)

    def find_columns(self, table: Table) -> Columns:
        return find_columns(table, given_columns(self, ["anchor", "positive", "negative", "text", "label"]))

    def read(self) -> MatchedTexts:
        sources = Sources.open(self)
        paired = "anchor" in sources.train.columns
        if paired != ("anchor" in sources.last.columns):
            raise UsageError(
                f"Only one of {self.train} and {sources.eval_reader.eval} holds pairs. Give both the same columns."
            )
        if not paired and self.document_prompt is not None:
            raise UsageError("Labelled texts all get --recipe.query_prompt. Leave --recipe.document_prompt out.")
        check_unused_columns(sources)
        self.choose_model(sources.files)
        text, sentence_config = self._open_model(sources, paired=paired)
        prompts = _prompts_of(sentence_config)
        records, preprocessing = tokenize(
            sources,
            text,
            partial(self._encoder, text, prompts),
            options=[prompts, self.max_negatives, sentence_config.lowers_case],
        )
        classes, codes = ([], None) if paired else self._number_classes(sources, records)
        held_out = partial(held_out_anchors, self, paired=paired)
        examples = sources.split(records, held_out, codes, group=anchor_groups, select=leading_rows)
        train = examples.train
        contrast: PairLoss | LabelLoss | GradeLoss
        if paired and is_graded(train.records):
            check_grades(self.train, train)
            contrast = GradeLoss(self.scale)
        elif paired:
            check_pairs(self.train, train, examples.eval)
            anchors, positives = matches(train)
            contrast = PairLoss(anchors, positives, self.scale)
        else:
            check_labelled(self.train, train)
            contrast = LabelLoss(self.scale)

        def as_dataset(split: Split) -> Any:
            if paired and is_graded(split.records):
                return GradedPairs(split) if split is train else GradeCorrelation(split)
            if split is train:
                return AnchorPairs(split) if paired else Classmates(split)
            return PairSearch(split) if paired else LabelSearch(split, train, classes)

        slots = int(AnchorPairs(train).sizes.max()) if paired else 2
        query, document = (unpooled_tokens(sentence_config, text.tokenizer, prompt) for prompt in prompts)
        meaning = classes[: train.labels.max() + 1], sentence_config.pooling, sentence_config.pools_prompts
        # A batch that is cut goes forward twice, which costs a CPU more than a long pass does.
        on_cpu = max(2 ** math.floor(math.log2(_UNITS_A_PASS / text.size)), 512)
        data = sources.as_data(
            examples,
            as_dataset,
            collate=TextCollator(text.collator, slots, (query, document)),
            length=token_count,
            packed=text.packed,
            max_tokens=text.token_cap(on_cpu),
            fingerprint=sources.fingerprint(examples, preprocessing, *meaning),
            example=_first_example(train, text.tokenizer, classes),
        )
        return MatchedTexts(
            examples=examples,
            data=data,
            base_files=hf.BaseFiles.of(self.model),
            text=text,
            sentence_config=sentence_config,
            contrast=contrast,
            classes=classes,
        )

    def fitted_settings(self) -> dict[str, Any]:
        count = len(self.reading.examples.train)
        batch_size = 16 if count < 500 else 32
        epochs = min(10, max(3 if count < 100_000 else 1, math.ceil(300 * batch_size / count)))
        # Labels reshape the space to a fixed set of classes. A search has to keep more of what the model knew.
        lr = (1e-4 if self.reading.paired else 3e-4) * min(1, 6 * 384 / self.reading.text.size)
        lr *= math.sqrt(batch_size / 32)
        metric = "spearman" if isinstance(self.reading.data.eval, GradeCorrelation) else "mrr"
        return {"batch_size": batch_size, "epochs": epochs, "lr": lr, "best_metric": f"max:eval/{metric}"}

    def describe(self) -> Mapping[str, Any]:
        reading = self.reading
        train = reading.examples.train
        sentence_config = reading.sentence_config
        roles = ("query", "document") if reading.paired else ("query",)
        lengths = train.records.lengths[np.append(train.rows, AnchorPairs(train).candidates()[1])]
        facts = {
            "eval_examples": len(reading.examples.eval or ()),
            "pooling": sentence_config.pooling,
            "prompts": {role: sentence_config.prompts[role] for role in roles if sentence_config.prompts.get(role)},
        }
        shared = {**describe_lengths(lengths, reading.text.max_length), **super().describe()}
        if not reading.paired:
            counts = np.bincount(train.labels).tolist()
            return {**facts, "labels": dict(zip(reading.classes, counts, strict=False)), **shared}
        duplicates = len(train) - distinct_matches(train).shape[1]
        return {**facts, "negatives": int((AnchorPairs(train).sizes - 2).sum()), **shared, "duplicates": duplicates}

    def _open_model(self, sources: Sources, *, paired: bool) -> tuple[hf.TextModel, SentenceConfig]:
        """Return the model with the length that it was made for, unless the training data has longer texts."""
        text = open_text_model(sources, "embedding", self.max_length)
        auto_class(self.model, text.config)  # It refuses what is no text encoder, before the files are read.
        sentence_config = read_sentence_config(self.model, text.config)
        if sentence_config.is_plain and text.is_classifier and self.began_with is None:
            self._leave_the_classifier_out(text.config)
        sentence_config = with_prompts(sentence_config, self.query_prompt, self.document_prompt, paired=paired)
        if sentence_config.lowers_case:
            lower_case(text.tokenizer)
        if self.max_length is None and not sentence_config.is_plain:
            own_length = sentence_config.max_length or text.tokenizer.model_max_length
            text = replace(text, max_length=min(own_length, text.context_length))
        measure = sentence_config.settings.get("similarity_fn_name")
        if measure not in (None, "cosine"):
            logger.warning("%s compares vectors by %s. It is trained and exported for the cosine.", self.model, measure)
        if self.max_length is None and self.long_texts == "fit":
            if has_longer_texts(*sources.train, text, _prompts_of(sentence_config)):
                text = text.with_longest_length()
            self.max_length = text.max_length
        return text, sentence_config

    def _leave_the_classifier_out(self, config: Any) -> None:
        if config.num_labels == 1:
            raise UsageError(
                f"{self.model} gives a text or a pair one score, as a reranker does, and has no vectors to tune. Train "
                "it with the recipe reranker. For vectors, choose a model such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        logger.info("%s is a classifier. Its output layer is left out, and its tokens' states are pooled.", self.model)

    def _encoder(self, text: hf.TextModel, prompts: tuple[str, str], table: Table, columns: Columns) -> Encoder:
        if max(len(text.tokenizer(prompt)["input_ids"]) for prompt in prompts) >= text.max_length:
            raise UsageError(
                f"The prompt leaves no room for a text in {text.max_length} tokens. See --recipe.max_length."
            )
        return Encoder(Reader(table, columns, text, self.max_negatives, prompts))

    def _number_classes(self, sources: Sources, records: list[Records]) -> tuple[list[str], list[np.ndarray]]:
        counts = [file.label_counts() for file in records]
        classes = Classes.of(counts, self.merge_labels, from_folders=sources.train.table.has_documents)
        return classes.names, [file.label_codes(classes.numbers) for file in records]

    # The model

    def load_model(self) -> nn.Module:
        text = self.reading.text
        return add_pooler(text.load_lazily(auto_class(self.model, text.config)), self.reading.sentence_config)

    def build_optimizer(self, model: Any, config: TrainConfig) -> torch.optim.Optimizer:
        has_negatives = self.reading.paired and AnchorPairs(self.reading.examples.train).sizes.max() > 2
        if config.batch_size == 1 and not has_negatives:
            raise UsageError("An example's negatives are the others in its batch, so batch_size must be 2 or more.")
        return super().build_optimizer(model, config)

    def sparse_embedding(self, model: Any) -> nn.Embedding | None:
        return self.reading.text.token_table(model)

    # Training and use

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        vectors = F.normalize(torch.cat([embed(model, part) for part in batch["parts"]]), dim=1)
        if not model.training:  # `summarize` has the loss, once it has the vectors of all candidates.
            return {"loss": Mean(0.0, 0), "vectors": Gather(vectors)}
        slots = vectors.index_select(0, batch["slots"].flatten()).unflatten(0, batch["slots"].shape)
        return WholeBatch(self.reading.contrast, slots, batch["identities"], batch["labels"])

    def summarize(self, metrics: dict[str, Any]) -> Mapping[str, Any]:
        return self.reading.data.eval.summarize(metrics["vectors"], self.scale)

    def export(self, model: Any, path: Path) -> None:
        text = self.reading.text
        save_encoder(model, path)
        self.reading.sentence_config.with_settings(similarity_fn_name="cosine").write(path, text.max_length)
        text.save_tokenizer(path)
        self.finish_export(path, **export_facts(text, self.long_texts))

    @classmethod
    def predict_file(cls, request: Request) -> None:
        predict(request)

    def export_as(self, model: Any, path: Path, format: str, quantize: str | None) -> None:
        if any(self.reading.data.collate.skipped):  # type: ignore[union-attr]
            raise UsageError(
                "This model leaves its prompt out of each vector, and an ONNX graph cannot tell where that ends. "
                "Use --format transformers."
            )
        export_onnx(self, model, path, quantize, lambda batch: batch["parts"][0]["inputs"], "sentence_embedding")

    def load_export(self, path: Path) -> Any:
        config = self.reading.text.config
        model = hf.load_export(auto_class(self.model, config), path)
        if (path / "model.onnx").is_file():  # An ONNX graph has its pooling within.
            return model
        return PaddedEncoder(add_pooler(model, read_sentence_config(str(path), config))).to(model.device).eval()

    def check_inputs(self, model: Any, path: Path) -> None:
        lowers_case_itself = self.reading.sentence_config.lowers_case and (path / "modules.json").is_file()
        if not lowers_case_itself:  # sentence-transformers does that before the tokenizer, where a model asks for it.
            self.reading.text.check_tokenizer(path)

    def plain_scoring(self, *, of_export: bool) -> PlainScoring:
        collate: Any = self.reading.data.collate

        def vectors_of(model: Any, part: dict[str, Any]) -> torch.Tensor:
            if not of_export:
                return embed(model, part)
            pooled = (part["pooled_into"] < len(part["starts"])).view_as(part["inputs"]["input_ids"])
            return model(**part["inputs"], pooled=pooled).sentence_embedding

        def loss(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
            vectors = torch.cat([vectors_of(model, part) for part in batch["parts"]])
            return {"loss": Mean(0.0, 0), "vectors": Gather(F.normalize(vectors, dim=1))}

        return PlainScoring(replace(collate, texts=self.reading.text.padded().collator), loss)

    @classmethod
    def facts_for(cls, model_dir: Path) -> Mapping[str, Any] | None:
        has_modules = (model_dir / "modules.json").is_file()
        name = hf.architecture_of(model_dir)
        is_encoder = name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and "LMHead" not in name
        if not (is_encoder or (has_modules and "Classification" not in name)):
            return None
        facts = plain_facts(model_dir)
        own = read_sentence_config(str(model_dir), hf.TextModel.open(model_dir).config).max_length
        return facts | {"max_length": min(own or facts["max_length"], facts["max_length"])}


def _prompts_of(sentence_config: SentenceConfig) -> tuple[str, str]:
    return sentence_config.prompts.get("query", ""), sentence_config.prompts.get("document", "")


def _first_example(train: Split, tokenizer: Any, classes: list[str]) -> str:
    if classes:
        return f"{tokenizer.decode(train[0].ids.tolist())} -> [[{classes[train[0].label]}]]"
    anchor, positive, *negatives = (tokenizer.decode(one.ids.tolist()) for one in AnchorPairs(train)[0].texts)
    return ", not ".join([f"{anchor} -> [[{positive}]]", *negatives])
