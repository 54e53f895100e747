"""A classifier's outputs are matched by name with those of the run, export or pretrained model that it starts from."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import exported, on_ranks
from PIL import Image
from safetensors.torch import load_file
from tiny_models import tiny_config, write_csv, write_jsonl
from toys import fit

from acctrain import TrainConfig, Trainer, UsageError
from acctrain.hf import Trained
from acctrain.recipes import Embedding, ImageClassification, TextClassification, TokenClassification

SETTINGS = {"steps": 3, "batch_size": 4, "lr": 1e-2, "precision": "fp32", "best_metric": "none"}
BEFORE, AFTER = ["b", "c", "d"], ["a", "B", "d", "e"]  # One goes, two come, and those that stay change their places.
TEXTS = ["ab", "cde", "f g", "hi j", "klm n", "opq", "rs", "tuv w"]


def same_names(trained, names):
    return Trained("", "", transformers.BertConfig(id2label=dict(enumerate(trained))), None).same_names(names)


def texts(folder, model, labels, **fields):
    rows = [[text + str(at), label] for at, label in enumerate(labels) for text in TEXTS[:2]]
    train = write_csv(folder / f"{len(labels)}.csv", [["text", "label"], *rows])
    return TextClassification(model=model, train=train, **fields)


def label_sets(folder, model, labels):
    return texts(folder, model, labels, task="multi-label")


def entities(folder, model, labels):
    rows = [{"tokens": ["x", label], "tags": ["O", f"B-{label}"]} for label in labels] * 2
    return TokenClassification(model=model, train=write_jsonl(folder / f"{len(labels)}.jsonl", rows))


def pictures(folder, model, labels):
    for at, label in enumerate(labels):
        (own := folder / str(len(labels)) / label).mkdir(parents=True, exist_ok=True)
        for level in (0, 9):
            Image.new("RGB", (16, 16), (60 * at, level, 0)).save(own / f"{level}.png")
    return ImageClassification(model=model, train=str(folder / str(len(labels))))


def save_vit(folder):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return str(folder)


def save_classifier(folder, encoder, kind=transformers.AutoModelForSequenceClassification, **head):
    torch.manual_seed(1)
    model = kind.from_config(tiny_config("bert", **head))
    torch.nn.init.normal_(model.classifier.bias)
    model.save_pretrained(shutil.copytree(encoder, folder))
    return str(folder)


def start_of(recipe, folder, source=None):
    return Trainer(recipe, TrainConfig(output_dir=folder / "next", init_from=source)).model


def rows_of(model):
    values = torch.cat([model.classifier.weight, model.classifier.bias[:, None]], 1).detach()
    return {name.lower(): values[at] for at, name in model.config.id2label.items()}


@pytest.mark.parametrize("make", [texts, label_sets, entities, pictures])
def test_the_classes_that_stay_keep_their_rows(tmp_path, encoder, caplog, make):
    base = save_vit(tmp_path / "base") if make is pictures else encoder
    trained = fit(make(tmp_path, base, BEFORE), run := tmp_path / "run", **SETTINGS).model
    before, fresh = rows_of(trained), rows_of(start_of(make(tmp_path, base, AFTER), tmp_path))
    for model, source in ((base, run), (base, run / "model"), (str(run / "model"), None)):
        caplog.clear()
        with caplog.at_level(logging.INFO, "acctrain"):
            started = start_of(make(tmp_path, model, AFTER), tmp_path, source)
        torch.testing.assert_close(started.base_model.state_dict(), trained.base_model.state_dict(), rtol=0, atol=0)
        for name, row in rows_of(started).items():
            if name in before:
                assert torch.equal(row, before[name]), name
            else:
                assert row[-1] == fresh[name][-1] and not any(torch.equal(row, one) for one in before.values())
        (told,) = [message for message in caplog.messages if "output layer" in message]
        assert ("5 of the 9" if make is entities else "2 of the 4") in told and "Dropped" in told


def two_stages(first, second, folder):
    fit(first, folder / "run", **SETTINGS)
    fit(second, folder / "next", **SETTINGS | {"lr": 1e-12, "init_from": folder / "run"})


@pytest.mark.long
def test_a_sharded_run_s_rows_are_matched_too(tmp_path, encoder):
    on_ranks(2, two_stages, texts(tmp_path, encoder, BEFORE), texts(tmp_path, encoder, AFTER), tmp_path, how="fsdp")
    before, after = (exported(tmp_path / name)["classifier.weight"] for name in ("run", "next"))
    torch.testing.assert_close(after[[1, 2]], before[[0, 2]])


def test_names_match_through_case_and_spaces_unless_that_is_ambiguous():
    rows = same_names(["US", "us", "New  York", "crane", "crane", "LABEL_0"], ["0", "crane", "new york", "us"])
    assert {at: row.source for at, row in rows.items()} == {2: 2, 3: 1}


@pytest.mark.parametrize(
    "head",
    [
        {"num_labels": 3},
        {"id2label": dict(enumerate("xyz"))},
        {"id2label": dict(enumerate(BEFORE)), "kind": transformers.AutoModelForTokenClassification},
    ],
)
def test_a_head_of_the_same_size_for_something_else_is_not_kept(tmp_path, encoder, head):
    base = save_classifier(tmp_path / "base", encoder, **head)
    theirs = load_file(f"{base}/model.safetensors")["classifier.weight"]
    for model, source in ((base, None), (encoder, base)):
        layer = start_of(texts(tmp_path, model, BEFORE), tmp_path, source).classifier
        assert not layer.bias.any() and not torch.isin(layer.weight, theirs).any()


def test_a_run_without_an_export_is_refused(tmp_path, encoder):
    fit(texts(tmp_path, encoder, BEFORE), run := tmp_path / "run", **SETTINGS)
    shutil.rmtree(run / "model")
    with pytest.raises(UsageError, match="acctrain export"):
        start_of(texts(tmp_path, encoder, BEFORE), tmp_path, run)


def scores_of(folder, *sides):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*sides, padding=True, return_tensors="pt")
    return model(**inputs).logits.detach()


def test_unnamed_outputs_are_the_classes_0_and_1_and_no_others():
    assert [row.source for _, row in sorted(same_names(["LABEL_0", "LABEL_1"], ["1", "0"]).items())] == [1, 0]
    assert not same_names(["LABEL_0", "LABEL_1"], ["1", "2"]) | same_names(["LABEL_0", "LABEL_1"], ["0", "1", "2"])


def test_a_regression_keeps_its_head_when_its_column_is_renamed(tmp_path, encoder):
    rows = [[text, 10 * at] for at, text in enumerate(TEXTS)]
    scores, ratings = (write_csv(tmp_path / f"{name}.csv", [["text", name], *rows]) for name in ("score", "rating"))
    first, second = (
        TextClassification(model=encoder, train=one, eval=one, task="regression") for one in (scores, ratings)
    )
    fit(first, tmp_path / "first", **SETTINGS | {"steps": 60, "lr": 3e-3})
    result = fit(second, tmp_path / "second", **SETTINGS | {"steps": 1, "init_from": tmp_path / "first"}).result
    assert result.baseline["eval/pearson"] > 0.9


def test_a_tagger_goes_on_with_its_source_s_way_of_splitting_words(tmp_path, encoder):
    first = entities(tmp_path, encoder, BEFORE)
    first.split_words = False
    fit(first, tmp_path / "first", **SETTINGS)
    for number, source in enumerate([tmp_path / "first", tmp_path / "first/model"]):
        fit(second := entities(tmp_path, encoder, BEFORE), tmp_path / str(number), **SETTINGS | {"init_from": source})
        assert not second.split_words


def test_a_regression_goes_on_in_its_own_units(tmp_path, encoder):
    first = texts(tmp_path, encoder, [100, 150, 400], task="regression")
    fit(first, run := tmp_path / "run", **SETTINGS)
    for number, (model, source) in enumerate(((encoder, run), (encoder, run / "model"), (str(run / "model"), None))):
        recipe = texts(tmp_path, model, [10, 90, 300, 900], task="regression")
        fit(recipe, again := tmp_path / str(number), **SETTINGS | {"lr": 1e-12, "init_from": source})
        torch.testing.assert_close(scores_of(again / "model", TEXTS), scores_of(run / "model", TEXTS))


@pytest.fixture
def reranker(tmp_path, encoder):
    """Its folder, and its score for each pair."""
    folder = save_classifier(tmp_path / "reranker", encoder, num_labels=1)
    return folder, scores_of(folder, TEXTS, TEXTS[::-1])[:, 0]


def tuned(folder, model, labels, **fields):
    rows = [["sentence1", "sentence2", "label"], *zip(TEXTS, TEXTS[::-1], labels, strict=True)]
    recipe = TextClassification(model=model, train=write_csv(folder / "pairs.csv", rows), **fields)
    fit(recipe, folder / "run", **SETTINGS | {"lr": 1e-12})
    return scores_of(folder / "run/model", TEXTS, TEXTS[::-1])


@pytest.mark.parametrize(("other", "relevant"), [("0", "1"), ("unrelated", "Relevant"), ("worse", "better")])
def test_a_reranker_s_score_becomes_the_odds_of_the_relevant_class(tmp_path, reranker, other, relevant):
    folder, scores = reranker
    logits = tuned(tmp_path, folder, [relevant if score > scores.median() else other for score in scores])
    place = json.loads((tmp_path / "run/model/config.json").read_text())["label2id"][relevant]
    torch.testing.assert_close(logits.softmax(1)[:, place], scores.sigmoid())


def test_a_reranker_s_score_is_brought_to_the_labels_scale(tmp_path, reranker):
    folder, scores = reranker
    labels = 50 + 7 * scores.numpy()
    np.testing.assert_allclose(tuned(tmp_path, folder, labels.tolist(), task="regression")[:, 0], labels, rtol=1e-5)


def test_a_reranker_never_loses_its_head_in_silence(tmp_path, reranker, caplog):
    tuned(tmp_path, reranker[0], [*"abcabcab"])
    assert sum("one score, which does not fit" in message for message in caplog.messages) == 1
    pairs = write_csv(tmp_path / "a.csv", [["query", "answer"], *zip(TEXTS, TEXTS[::-1], strict=True)])
    with pytest.raises(UsageError, match=r"as a reranker does.*the recipe reranker"):
        Embedding(model=reranker[0], train=pairs).build_data()
