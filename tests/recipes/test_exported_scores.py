"""The default export, loaded plainly, has the run's scores. The base's files are in bf16, and the run is short."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from harness import rows_of
from PIL import Image
from sentence_transformers import SentenceTransformer
from sklearn.metrics import f1_score
from tiny_models import save_decoder, save_encoder, write_jsonl
from toys import fit

from acctrain.recipes import Embedding, ImageClassification, TextClassification, TokenClassification


def in_bf16(folder):
    transformers.AutoModel.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return in_bf16(save_encoder(tmp_path_factory.mktemp("narrow")))


def words(count, seed):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefghij", k=draw.randint(4, 9))) for _ in range(count)]


def trained(kind, model, row, folder, rows=40, **settings):
    """The export's folder, the scores that the run logged for its weights, and the evaluation's rows."""
    held_out = [*map(row, words(30, 1))]
    train = write_jsonl(folder / "train.jsonl", map(row, words(rows, 0)))
    recipe = kind(model=model, train=train, eval=write_jsonl(folder / "eval.jsonl", held_out))
    result = fit(recipe, folder / "run", **{"steps": 6} | settings).result
    scores = [row for row in rows_of(folder / "run") if row["step"] == result.model_step and "eval/loss" in row]
    assert {name: result.metrics[name] for name in scores[0] if name.startswith("eval/")}.items() <= scores[0].items()
    return str(folder / "run/model"), scores[0], held_out


def answers(task, export, inputs):
    found = transformers.pipeline(task, export)(inputs, top_k=None if task == "text-classification" else 9)
    return [{one["label"]: one["score"] for one in answer} for answer in found]


def assert_same_classes(scores, found, labels):
    losses = [-np.log(own[label]) for own, label in zip(found, labels, strict=True)]
    assert scores["eval/loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert scores["eval/accuracy"] == pytest.approx(
        np.mean(np.array([max(own, key=own.get) for own in found]) == labels)
    )


def test_single_label(tmp_path, narrow):
    export, scores, rows = trained(
        TextClassification, narrow, lambda text: {"text": text, "label": min(text[0], "c")}, tmp_path
    )
    found = answers("text-classification", export, [row["text"] for row in rows])
    assert_same_classes(scores, found, [row["label"] for row in rows])


def test_regression(tmp_path, narrow):
    export, scores, rows = trained(
        TextClassification, narrow, lambda text: {"text": text, "score": 100 + sum(text.encode()) / 7}, tmp_path
    )
    found = answers("text-classification", export, [row["text"] for row in rows])
    errors = [abs(own["score"] - row["score"]) for own, row in zip(found, rows, strict=True)]
    assert scores["eval/mae"] == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.parametrize("kind", ["encoder", "decoder", "an earlier step"])
def test_multi_label_with_its_thresholds_and_tables(tmp_path, narrow, kind):
    model = in_bf16(save_decoder(tmp_path / "base")) if kind == "decoder" else narrow
    settings = {"best_metric": "max:eval/loss", "eval_every": 2, "eval_at_start": False, "steps": 12, "lr": 2e-3}
    export, scores, rows = trained(
        TextClassification,
        model,
        lambda text: {"text": text, "labels": [letter for letter in "abc" if letter in text]},
        tmp_path,
        rows=220,
        **settings if kind == "an earlier step" else {},
    )
    assert scores["step"] < 12
    found = answers("text-classification", export, [row["text"] for row in rows])
    true = [[name in row["labels"] for name in "abc"] for row in rows]
    chosen = [[own[name] > 0.5 for name in "abc"] for own in found]
    assert scores["eval/micro_f1"] == pytest.approx(f1_score(true, chosen, average="micro"))
    table = json.loads((tmp_path / "run/tables.json").read_text())["Scores by class"]
    by_label = dict(zip("abc", f1_score(true, chosen, average=None), strict=True))
    assert {row["label"]: row["f1"] for row in table} == pytest.approx(by_label)


def test_entities(tmp_path, narrow):
    def row(text):
        return {
            "text": " ".join(text),
            "spans": [[2 * at, 2 * at + 1, one] for at, one in enumerate(text) if one < "d"],
        }

    export, scores, rows = trained(TokenClassification, narrow, row, tmp_path, best_metric="none")
    model = transformers.AutoModelForTokenClassification.from_pretrained(export)
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(export), 0.0, 0
    for text in (one["text"] for one in rows):
        tags = torch.tensor([model.config.label2id.get(f"B-{letter}", 0) for letter in text])
        logits = model(**tokenizer(text, return_tensors="pt")).logits[0, 1:-1]
        total, count = (
            total + torch.nn.functional.cross_entropy(logits, tags, reduction="sum").item(),
            count + len(tags),
        )
    assert scores["eval/loss"] == pytest.approx(total / count, rel=1e-5)


def test_pictures(tmp_path):
    transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ).save_pretrained(base := tmp_path / "base")
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(base)
    for name in ("LICENSE", "processor_config.json"):
        (base / name).write_text("{}")

    def row(text):
        Image.new("RGB", (9, 7), tuple(25 * (code - 97) for code in text.encode()[:3])).save(tmp_path / f"{text}.png")
        return {"image": str(tmp_path / f"{text}.png"), "label": "dark" if text[0] < "f" else "red"}

    export, scores, rows = trained(ImageClassification, in_bf16(base), row, tmp_path)
    found = answers("image-classification", export, [row["image"] for row in rows])
    assert_same_classes(scores, found, [row["label"] for row in rows])
    # A processor's config would take the place of the one that says how the pictures were resized.
    assert [(Path(export) / name).exists() for name in ("LICENSE", "processor_config.json")] == [True, False]
    config = json.loads((Path(export) / "preprocessor_config.json").read_text())
    assert config["image_processor_type"] == "ViTImageProcessor"


def test_embedding(tmp_path, narrow):
    export, scores, rows = trained(
        Embedding, narrow, lambda text: {"query": text, "passage": text[::-1] + "x"}, tmp_path
    )
    model = SentenceTransformer(export)
    cosines = model.similarity(*(model.encode([row[side] for row in rows]) for side in ("query", "passage")))
    ranks = (cosines >= cosines.diag()[:, None]).sum(1)
    assert scores["eval/mrr"] == pytest.approx((1 / ranks).mean().item())
    loss = torch.nn.functional.cross_entropy(20 * cosines, torch.arange(len(rows)))
    assert scores["eval/loss"] == pytest.approx(loss.item(), rel=1e-4)
    pooling = json.loads((Path(export) / "1_Pooling/config.json").read_text())
    assert (pooling["word_embedding_dimension"], pooling["pooling_mode_mean_tokens"]) == (32, True)
