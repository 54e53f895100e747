"""A run says how its model has changed, and how sure that is. Any model is scored without its run."""

import csv
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
import transformers
from harness import on_ranks, result_of
from scipy import stats
from sklearn.metrics import f1_score
from tiny_models import write_jsonl
from toys import StopAt, fit
from trained import RECIPES, row_of

from acctrain import Estimate
from acctrain.cli import main
from acctrain.recipes import CausalLM
from acctrain.recipes.common.tasks.classifying import Hits


@pytest.mark.parametrize("right", [0, 5, 16])
def test_a_share_gets_wilson_s_interval(right):
    estimate = Estimate.mean(np.arange(16) < right)
    expected = stats.binomtest(right, 16).proportion_ci(method="wilson")
    assert (estimate, estimate.low, estimate.high) == pytest.approx((right / 16, *expected), abs=1e-4)
    assert pickle.loads(pickle.dumps(estimate)).high == estimate.high


def test_intervals_hold_the_true_score_95_times_in_100():
    random = np.random.default_rng(0)

    def draw(size):
        true = random.integers(3, size=size)
        guess = np.where(random.random(size) < 0.7, true, random.integers(3, size=size))
        tokens = random.integers(1, 30, size)
        return true, guess, tokens * random.gamma(4, 0.5, size), tokens

    held = []
    for _ in range(150):
        true, guess, losses, tokens = draw(120)
        hits = Hits.of(3, true[:, None], guess[:, None], [[a] * int(a == b) for a, b in zip(true, guess, strict=True)])
        f1, loss = hits.scores("macro_f1")["macro_f1"], Estimate.mean(losses, tokens)
        held.append([f1.low < 0.8 < f1.high, loss.low < 2 < loss.high])
    assert f1 == pytest.approx(f1_score(true, guess, average="macro"))
    assert np.mean(held, 0) == pytest.approx([0.95, 0.95], abs=0.045)


@pytest.mark.parametrize("name", RECIPES)
def test_every_metric_is_shown_before_and_after_with_its_interval(run_of, name):
    trained = run_of(name)
    result = trained.result
    assert result["intervals"].keys() == result["baseline_intervals"].keys() == result["baseline"].keys()
    assert result["eval_examples"] == 60 and main(["report", str(trained.run)]) == 0
    card, report = ((trained.run / file).read_text() for file in ("model/README.md", "report.html"))
    for metric, (low, high) in result["intervals"].items():
        assert low <= result["metrics"][metric] <= high
        before, after = (f"{result[side][metric]:.4g}" for side in ("baseline", "metrics"))
        (line,) = (line for line in card.splitlines() if line.startswith(f"| {metric} |"))
        if max(result["baseline"][metric], result["metrics"][metric]) < 1000:
            assert f"| {after} |" in line and f"| {before} |" in line and f">{before}<" in report


def greedy(folder, prompts):
    """Plain transformers' answers, each with whether it ended."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for prompt in prompts:
        ids = tokenizer(f"<start>user\n{prompt}<end>\n<start>assistant\n", return_tensors="pt").input_ids
        said = model.generate(ids, max_new_tokens=26, eos_token_id=[2, 4])[0, ids.shape[1] :]
        yield tokenizer.decode(said, skip_special_tokens=True).strip(), said[-1] in (2, 4)


def test_exact_match_and_the_samples_are_what_transformers_generates(run_of):
    trained = run_of("causal-lm")
    rows = [row_of("causal-lm", number) for number in range(300, 360)]
    answers = greedy(trained.run / "model", [row["prompt"] for row in rows])
    matches = [answer == (row["response"], True) for answer, row in zip(answers, rows, strict=True)]
    assert 0 < np.mean(matches) == trained.result["metrics"]["eval/exact_match"] < 1
    samples = json.loads((trained.run / "tables.json").read_text())["Samples"]
    assert len(samples) == 3
    for sample in samples:
        assert {"prompt": sample["prompt"], "response": sample["reference"]} in rows
        for column, folder in (("before", trained.base), ("after", trained.run / "model")):
            ((text, has_ended),) = greedy(folder, [sample["prompt"]])
            assert sample[column] == text + ("" if has_ended else " ...")
        assert sample["prompt"] not in (trained.run / "model/README.md").read_text()


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_answer_counts_when_it_is_right_in_other_tokens(run_of, tmp_path, is_sharded):
    """The model has learnt a space before each answer, which the held-out answers do not have."""
    trained = run_of("causal-lm")
    files = {}
    for name, answer in (("train", "\t\tyes"), ("eval", "yes")):
        files[name] = str(tmp_path / f"{name}.jsonl")
        (tmp_path / f"{name}.jsonl").write_text(
            "".join(f"{json.dumps({'prompt': f'{name} {n}', 'response': answer})}\n" for n in range(8))
        )
    settings = {"steps": 40, "lr": 0.01, "best_metric": "none", "precision": "fp32"}

    def train():
        fit(CausalLM(model=trained.base, **files), tmp_path / "run", **settings)

    if is_sharded:
        on_ranks(2, train, how="fsdp")
    else:
        train()
    metrics = result_of(tmp_path / "run")["metrics"]
    assert set(greedy(tmp_path / "run/model", [f"eval {n}" for n in range(8)])) == {("yes", True)}
    assert metrics["eval/exact_match"] == 1 > metrics["eval/token_accuracy"]


@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_two_processes_and_a_pause_give_the_same_scores_and_samples_unless_sharded(run_of, tmp_path, capsys, how):
    """A sharded run makes no samples: each token would gather the whole model."""
    trained = run_of("causal-lm")

    def train(folder, *stops):
        for callbacks in (*([stop] for stop in stops), []):
            recipe = CausalLM(model=trained.base, train=trained.train, eval_fraction=0.2)
            fit(recipe, folder, *callbacks, steps=6, lr=0.01, precision="fp32", eval_every=3)

    train(tmp_path / "one")
    *_, scores, _, loss, _, _, _, last = capsys.readouterr().err.splitlines()
    assert scores == "Scores on 12 evaluation examples, with 95% intervals:" and last.startswith("Finished")
    assert loss.split()[0] == "eval/loss" and loss.count(" to ") == 2
    on_ranks(2, train, tmp_path / "two", StopAt(4), how=how)
    one, two = (result_of(tmp_path / name) for name in ("one", "two"))
    for key in ("intervals", "baseline_intervals"):
        assert two[key] == {name: pytest.approx(bounds, rel=1e-3) for name, bounds in one[key].items()}
    if how == "fsdp":
        assert not (tmp_path / "two/tables.json").exists()
    else:
        assert (tmp_path / "two/tables.json").read_text() == (tmp_path / "one/tables.json").read_text()


def evaluated(capsys, *words):
    capsys.readouterr()
    assert main(["evaluate", *map(str, words), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", RECIPES)
def test_the_export_alone_gets_the_run_s_scores(run_of, tmp_path, capsys, name):
    trained = run_of(name)
    scores = evaluated(capsys, shutil.copytree(trained.run / "model", tmp_path / "moved"), trained.eval)
    expected = {key: value for key, value in trained.result["metrics"].items() if key.startswith("eval/")}
    if name == "multi-label":  # The export's logits have the thresholds in them.
        del scores["eval/loss"], expected["eval/loss"]
    if name == "preference":  # Margins take the starting model.
        assert 0 <= scores.pop("eval/chosen_is_likelier") <= 1
        expected = {"eval/chosen_log_prob": expected["eval/chosen_log_prob"]}
    assert scores == pytest.approx(expected, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", sorted(set(RECIPES) - {"preference", "regression", "multi-label", "lora"}))
def test_a_model_from_elsewhere_is_scored_and_predicts(run_of, tmp_path, capsys, name):
    trained = run_of(name)
    plain = shutil.copytree(trained.run / "model", tmp_path / "plain", ignore=shutil.ignore_patterns("*acctrain*"))
    expected = {key: value for key, value in trained.result["metrics"].items() if key.startswith("eval/")}
    assert evaluated(capsys, plain, trained.eval) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert main(["predict", str(plain), trained.eval, "--max-new-tokens=8"]) == 0
    assert len(list(csv.DictReader(capsys.readouterr().out.splitlines()))) == 60


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_run_is_scored_by_class_after_its_training_file_has_gone(run_of, tmp_path, capsys, is_edited):
    trained = run_of("single-label")
    run = shutil.copytree(trained.run, tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(trained.train, str(tmp_path / "gone.jsonl")))
    if is_edited:
        write_jsonl(tmp_path / "gone.jsonl", [row_of("single-label", number) for number in range(59)])
    rows = [("text", "label"), ("berry 1", "B"), ("citrus 2", "b"), ("apple 3", "new")]
    (tmp_path / "new.csv").write_text("\n".join(map(";".join, rows)))
    pipeline = transformers.pipeline("text-classification", run / "model")
    right = [pipeline(text)[0]["label"] == label.lower() for text, label in rows[1:]]
    assert evaluated(capsys, run, tmp_path / "new.csv")["eval/accuracy"] == pytest.approx(np.mean(right))
    assert main(["evaluate", str(run), str(tmp_path / "new.csv")]) == 0
    assert "Scores by class\n  label  examples  precision" in capsys.readouterr().out
    (tmp_path / "other.csv").write_text("text,label\nhello,yes\nbye,no\n")
    assert main(["evaluate", str(run), str(tmp_path / "other.csv")]) == 2
    assert "has none of the model's labels" in capsys.readouterr().err


def test_a_model_s_labels_may_be_in_any_order(run_of, tmp_path, capsys):
    trained = run_of("single-label")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(trained.run / "model")
    with torch.no_grad():
        for parameter in model.classifier.parameters():
            parameter.copy_(parameter[[2, 0, 1]])
    model.config.id2label = dict(enumerate("cab"))
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(trained.run / "model").save_pretrained(tmp_path)
    assert evaluated(capsys, tmp_path, trained.eval)["eval/loss"] == pytest.approx(
        trained.result["metrics"]["eval/loss"], rel=1e-4
    )
