"""Confidences, the likeliest labels, mislabelled rows and LoRA."""

import csv
import json

import numpy as np
import pytest
import transformers
from harness import assert_close, assert_identical, exported, on_ranks
from scipy.special import expit
from tiny_models import write_csv
from toys import StopAt, fit, told
from trained import WORDS, save_pictures

from acctrain.cli import main
from acctrain.recipes import ImageClassification, TextClassification
from acctrain.recipes.common.tasks.calibration import coverage_tables


def test_an_overconfident_model_s_thresholds_hold_on_other_rows():
    random = np.random.default_rng(0)
    odds = random.normal(6, 4, (2, 20000))
    is_right = random.random(odds.shape) < expit(odds / 3 - 0.5)
    tables = coverage_tables(expit(odds[0]), is_right[0])
    assert tables["Calibration"][0]["slope"] == pytest.approx(1 / 3, abs=0.04)
    for row in tables["Coverage and accuracy"][:7]:
        reached = expit(odds[1]) >= row["confidence from"]
        assert (reached.mean(), is_right[1][reached].mean()) == pytest.approx(
            (row["coverage"], row["accuracy"]), abs=0.03
        )
        assert row["accuracy"] > row["calibrated confidence from"]
    assert coverage_tables(expit(odds[0, :20]), is_right[0, :20])["Calibration"] == []


def test_predict_gives_the_table_s_coverage_and_the_pipeline_s_top_labels(run_of, tmp_path):
    trained = run_of("single-label")
    assert main(["predict", str(trained.run), trained.eval, "--top-k=2", "-o", str(tmp_path / "out.jsonl")]) == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    pipeline = transformers.pipeline("text-classification", trained.run / "model", top_k=2)
    for row, expected in zip(rows, pipeline([row["text"] for row in rows]), strict=True):
        assert row["top_labels"] == [one["label"] for one in expected]
        assert row["top_confidences"] == pytest.approx([one["score"] for one in expected], abs=1e-4)
    table = json.loads((trained.run / "model/acctrain.json").read_text())["coverage"]
    assert table == json.loads((trained.run / "tables.json").read_text())["Coverage and accuracy"]
    for line in table:
        kept = [row for row in rows if row["calibrated_confidence"] >= line["calibrated confidence from"]]
        assert len(kept) / len(rows) == line["coverage"]
        assert np.mean([row["label"] == row["predicted_label"] for row in kept]) == line["accuracy"]


def test_the_audit_names_the_lines_of_flipped_labels(run_of, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        TextClassification, "fitted_settings", lambda self: {"epochs": 12, "lr": 3e-3, "batch_size": 32}
    )
    rows = [[f"{WORDS['abc'[number % 3]]} {number}", "abc"[number % 3]] for number in range(300)]
    for number in range(7, 300, 25):
        rows[number][1] = "abc"[(number + 1) % 3]
    file = write_csv(tmp_path / "rows.csv", [("text", "label"), ("", "a"), *rows])
    words = [
        f"--recipe.train={file}",
        f"--recipe.model={run_of('single-label').base}",
        f"--output-dir={tmp_path / 'run'}",
    ]
    assert main(["train", "text-classification", *words, "--recipe.eval_fraction=0.1", "--steps=1"]) == 0
    capsys.readouterr()
    assert main(["audit", str(tmp_path / "run")]) == 0
    shown = capsys.readouterr()
    listed = {row["where"]: row["likely_label"] for row in csv.DictReader(shown.out.splitlines())}
    flipped = {f"{file}, line {number + 3}": "abc"[number % 3] for number in range(7, 300, 25)}
    assert listed.items() <= flipped.items() and len(listed) >= 7
    assert f"{len(listed)} of the 270 training rows" in shown.err


def test_the_audit_names_a_picture_in_the_wrong_folder(run_of, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        ImageClassification, "fitted_settings", lambda self: {"epochs": 10, "lr": 3e-3, "batch_size": 16}
    )
    folder = save_pictures(tmp_path / "pictures", range(90))
    (tmp_path / "pictures/a/9.png").rename(tmp_path / "pictures/b/9.png")
    base = run_of("image-classification").base
    fit(ImageClassification(train=folder, model=base, eval_fraction=0), tmp_path / "run", steps=1)
    assert main(["audit", str(tmp_path / "run")]) == 0
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["where"].endswith("b/9.png") and (row["label"], row["likely_label"]) == ("b", "a")


def test_the_audit_is_for_single_labels(run_of, capsys):
    for name in ("regression", "lora"):
        assert main(["audit", str(run_of(name).run)]) == 2
    assert capsys.readouterr().err.count("one label") == 2


def test_lora_trains_adapters_and_the_head_alike_on_any_processes(run_of, tmp_path):
    trained = run_of("single-label")
    settings = {"steps": 4, "precision": "fp32", "best_metric": "none"}

    def train(folder, *callbacks, rank=2, **more):
        recipe = TextClassification(model=trained.base, train=trained.train, eval=trained.eval, lora_rank=rank)
        return fit(recipe, folder, *callbacks, **settings | more).result.metrics

    metrics = train(tmp_path / "one")
    base = transformers.AutoModel.from_pretrained(trained.base).state_dict()
    changed = [name for name, value in base.items() if not exported(tmp_path / "one")[f"bert.{name}"].equal(value)]
    assert changed and all(
        name.endswith(("dense.weight", "query.weight", "key.weight", "value.weight", "pooler.dense.bias"))
        for name in changed
    )
    train(tmp_path / "resumed", StopAt(2))
    train(tmp_path / "resumed")
    assert_identical(exported(tmp_path / "resumed"), exported(tmp_path / "one"))
    on_ranks(2, train, tmp_path / "two", how="fsdp")
    assert_close(exported(tmp_path / "two"), exported(tmp_path / "one"))
    for number, (source, rank) in enumerate([("one", 2), ("one/model", 2), ("one/model", 0)]):
        recipe = TextClassification(model=trained.base, train=trained.train, eval=trained.eval, lora_rank=rank)
        result = fit(recipe, tmp_path / f"on-{number}", **settings, init_from=tmp_path / source).result
        assert result.baseline["eval/loss"] == pytest.approx(metrics["eval/loss"], rel=1e-5)
    recipe = TextClassification(model=trained.base, train=trained.train)
    assert "has adapters" in told(recipe, tmp_path / "refused", init_from=tmp_path / "one")
