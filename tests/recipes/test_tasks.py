"""Several labels and scores: which task a file calls for, and exports that transformers reads rightly."""

import csv
import json
import logging
import random
import re
from collections import Counter

import numpy as np
import pytest
import torch
from harness import TRAIN, assert_close, exported, launcher, result_of, run
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import f1_score
from tiny_models import save_decoder, write_csv, write_jsonl
from torch.nn import functional as F
from transformers import pipeline

import acctrain
from acctrain import UsageError
from acctrain.cli import main
from acctrain.recipes import TextClassification
from acctrain.recipes.common.tasks.choice import choose
from acctrain.recipes.common.tasks.thresholds import choose_thresholds

ROWS = [
    ("one", ["a"]),
    ("two", ["a", "b"]),
    ("three", ["b"]),
    ("four", ["c", "a"]),
    ("five", ["c"]),
    ("six", ["b", "c"]),
]


@pytest.fixture
def read(encoder):
    def read(source, **fields):
        recipe = TextClassification(model=encoder, train=str(source), **{"eval_fraction": 0} | fields)
        recipe.build_data()
        return recipe

    return read


def joined(separator):
    return lambda folder: write_csv(
        folder / "a.csv", [("text", "labels"), *((t, separator.join(own)) for t, own in ROWS)]
    )


def ticked(yes, no):
    rows = [
        (number, text, *(yes if label in own else no for label in "abc")) for number, (text, own) in enumerate(ROWS)
    ]
    return lambda folder: write_csv(folder / "a.csv", [("id", "text", *"abc"), *rows])


def fasttext(folder):
    (folder / "a.train").write_text("".join(f"{' '.join(f'__label__{x}' for x in own)} {text}\n" for text, own in ROWS))
    return folder / "a.train"


def class_labels(folder):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), labels=datasets.List(datasets.ClassLabel(names=[*"abc"]))
    )
    datasets.Dataset.from_list([{"text": t, "labels": own} for t, own in ROWS], features).to_parquet(
        folder / "a.parquet"
    )
    return folder / "a.parquet"


FORMS = {
    **{f"joined by {separator!r}": joined(separator) for separator in ("#", ",", ", ", "|", ";")},
    "lists": lambda folder: write_jsonl(folder / "a.jsonl", [{"text": text, "labels": own} for text, own in ROWS]),
    "objects": lambda folder: write_jsonl(
        folder / "a.jsonl", [{"text": t, "label": {x: x in own for x in "abc"}} for t, own in ROWS]
    ),
    "pandas": lambda folder: write_csv(folder / "a.csv", [("text", "tags"), *ROWS]),
    "NumPy": lambda folder: write_csv(folder / "a.csv", [("text", "tags"), *((t, np.array(own)) for t, own in ROWS)]),
    "tuples": lambda folder: write_csv(folder / "a.csv", [("text", "tags"), *((t, tuple(own)) for t, own in ROWS)]),
    "1 and 0": ticked(1, 0),
    "TRUE and FALSE": ticked("TRUE", "FALSE"),
    "crosses": ticked("x", ""),
    "fastText": fasttext,
    "ClassLabel": class_labels,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_several_labels_is_read_alike(read, tmp_path, caplog, form):
    caplog.set_level(logging.INFO, "acctrain")
    recipe = read(FORMS[form](tmp_path))
    facts = recipe.describe()
    assert (facts["task"], facts["labels"]) == ("multi-label", {"a": 3, "b": 3, "c": 3})
    assert [recipe.reading.task.show(code) for code in recipe.reading.examples.train.labels] == [
        ", ".join(sorted(own)) for _, own in ROWS
    ]
    assert "The task is multi-label" in caplog.text
    assert "WARNING" not in caplog.text


def cells(*labels, times=3):
    return Counter(dict.fromkeys(labels, times))


@pytest.mark.parametrize(
    ("found", "task", "flag"),
    [
        (cells("spam", "ham"), "single-label", None),
        (cells("0", "1"), "single-label", None),
        (cells("C#", "F#", "C", "F"), "single-label", None),
        (cells("[BUG]", "[DOC]"), "single-label", None),
        (cells("card lost", "card stolen", "refund"), "single-label", None),
        (cells("Billing, refunds", "Bugs", "Login"), "single-label", "label_separator ','"),
        (cells("a", "b", "a b"), "single-label", "label_separator ' '"),
        (cells(*"12345"), "single-label", "task regression"),
        (cells(*map(str, range(18, 90))), "single-label", "task regression"),
        (cells("3", "3,5", "4", "4,5", "5"), "single-label", "task regression"),
        (cells(*(f"1.{section}" for section in range(1, 30))), "single-label", "task regression"),
        (cells(*(f"{value / 7:.2f}" for value in range(30))), "regression", "The task is regression"),
        (cells(*(f"{value / 7:.2f}".replace(".", ",") for value in range(30))), "regression", "The task is regression"),
        (cells(*map(str, range(28)), times=50) + cells("8,20", "1,4", "6,7"), "multi-label", "The task is multi-label"),
        (cells("[0, 1, 1]", "[1, 0, 0]"), "multi-label", "The task is multi-label"),
        (cells("[0, 1, 0]", "[1, 0, 0]"), "single-label", None),
    ],
)
def test_auto_decides_where_the_labels_are_clear_and_otherwise_names_the_flag(caplog, found, task, flag):
    caplog.set_level(logging.INFO, "acctrain")
    assert choose(found, "auto", None).task == task
    assert flag in caplog.text if flag else not caplog.text


def test_a_folder_for_each_class_and_fasttext_s_lines(read, tmp_path):
    for name, text in {
        "a/1.txt": "x\n\ny",
        "a/deep/2.txt": "z",
        "b/3": "w, v",
        "b/.hidden": "h",
        "README.md": "r",
    }.items():
        (tmp_path / "classes" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "classes" / name).write_text(text)
    (tmp_path / "lines.txt").write_text("__label__a x y\n\nz __label__a\n__label__b\tw, v\n")
    facts = [read(tmp_path / name).describe() for name in ("classes", "lines.txt")]
    assert [(found["task"], found["labels"]) for found in facts] == [("single-label", {"a": 2, "b": 1})] * 2
    assert [found["example"] for found in facts] == ["<start>x\n\ny<eos> -> [[a]]", "<start>x y<eos> -> [[a]]"]
    (tmp_path / "classes/a/deep/2.txt").rename(tmp_path / "classes/b/2.txt")
    assert read(tmp_path / "classes").describe()["labels"] == {"a": 1, "b": 2}


def test_an_unused_title_is_named_with_the_flag_that_joins_it(read, tmp_path, caplog):
    source = write_csv(tmp_path / "a.csv", [("title", "body", "label"), *[("T", "B", label) for label in "aabb"]])
    read(source)
    template = re.search(r"'title' is not shown.*--recipe.text_column '(.*)'", caplog.text)[1]
    caplog.clear()
    assert read(source, text_column=template).describe()["example"] == "<start>T\nB<eos> -> [[a]]"
    assert not caplog.text


def test_spellings_of_one_number_are_named_and_can_be_merged(read, tmp_path, caplog):
    source = write_csv(
        tmp_path / "a.csv", [("text", "label"), *zip("abcdef", ["1", "0", "1.0", "0.0", "1", "10"], strict=True)]
    )
    assert read(source).describe()["labels"] == {"0": 2, "1": 3, "10": 1}
    assert len(read(source, merge_labels=True).describe()["labels"]) == 5
    assert re.search("'1' and '1.0', '0' and '0.0'.*--recipe.merge_labels numbers", caplog.text)
    assert read(source, merge_labels="numbers").describe()["labels"] == {"0": 2, "1": 3, "10": 1}


@pytest.mark.parametrize(
    ("labels", "fields", "message"),
    [
        ([value / 7 for value in range(30)] + ["N/A"], {}, "line 31: the label 'N/A' is not a number"),
        (["1,500", "12"], {"task": "regression"}, "line 1: .*thousands separator"),
        ([2, 2], {"task": "regression"}, "Every training row has the value 2"),
        ([1, 2], {"task": "regression", "class_weights": True}, "no classes to weigh"),
        ([["a"], ["a", "b"]], {"task": "single-label"}, "line 2: .* has 2 labels"),
        ([[1, 0, 1], [0, 1, 1], [0, 0, 1], [1, 0]], {}, "line 4: .*not a list of 3 ticks"),
        ([[0.3, 0.7], [0.5, 0.5]], {}, "line 1: .*not a list of 2 ticks"),
        ([value / 7 for value in range(30)] + ["NA"] * 9, {}, "line 31: the label 'NA' is not a number"),
        (["a,b", "a|b"], {"task": "multi-label"}, "Say which joins them"),
        (["a", "b"], {"task": "regression", "label_separator": ","}, "label_separator"),
        (["a", "b"], {"class_weights": {"c": 2}}, "class_weights has c: 2.*a, b"),
        (["a", "b"], {"text_column": "{text} {label}"}, "cannot be both"),
        (["a", "b"], {"task": "multilabel"}, "multi-label or regression"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_refused(read, tmp_path, labels, fields, message):
    with pytest.raises(UsageError, match=message):
        read(write_jsonl(tmp_path / "a.jsonl", [{"text": "x", "label": label} for label in labels]), **fields)


@pytest.mark.parametrize(("weights", "expected"), [("balanced", [2 / 3, 2]), ({"b": 5}, [1, 5])])
def test_class_weights_give_torch_s_weighted_loss_however_the_batch_is_split(read, tmp_path, weights, expected):
    task = read(
        write_csv(tmp_path / "a.csv", [("text", "label"), *zip("wxyz", "aaab", strict=True)]), class_weights=weights
    ).reading.task
    logits, codes = torch.linspace(-1, 2, 8).view(4, 2).sin(), torch.tensor([0, 0, 0, 1])
    parts = [task.loss(logits[part], codes[part], training=True)["loss"] for part in (slice(1), slice(1, 4))]
    mean = sum(part.total for part in parts) / sum(part.count for part in parts)
    torch.testing.assert_close(mean, F.cross_entropy(logits, codes, torch.tensor(expected, dtype=torch.float32)))


def test_thresholds_follow_a_label_s_own_scores_only_when_it_has_many_examples():
    generator = torch.Generator().manual_seed(0)
    true = torch.rand(2000, 4, generator=generator) < torch.tensor([0.3, 0.3, 0.3, 0.002])
    middles = torch.tensor([-2.0, -2.0, 1.0, 3.0])
    logits = middles + 2 * true - 1 + 0.5 * torch.randn(2000, 4, generator=generator)
    thresholds = choose_thresholds(zip(logits.split(300), true.split(300), strict=True), 4)
    torch.testing.assert_close(thresholds[:3], middles[:3], rtol=0, atol=0.4)
    assert thresholds[3] < 0


def lettered(count, seed):
    """Each of three letters is a label, where the text has it."""
    draw = random.Random(seed)
    sets = [[x for x, share in zip("abc", (0.6, 0.3, 0.1), strict=True) if draw.random() < share] for _ in range(count)]
    return [
        {"text": "".join(draw.sample([*own * 3, *draw.choices("wxyz", k=6)], 3 * len(own) + 6)), "labels": own}
        for own in sets
    ]


def predicted(run_folder, source, tmp_path):
    assert main(["predict", str(run_folder), source, "-o", str(tmp_path / "out.jsonl")]) == 0
    return [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]


def tables_of(run_folder):
    assert main(["report", str(run_folder), "--output", str(run_folder.with_suffix(".html"))]) == 0
    tables = json.loads((run_folder / "tables.json").read_text())
    assert all(title in run_folder.with_suffix(".html").read_text() for title in tables)
    return tables


@pytest.mark.parametrize("kind", ["with a bias", "without"])
def test_multi_label_scores_are_those_of_the_pipeline_and_of_predict(encoder, tmp_path, kind):
    model = encoder if kind == "with a bias" else save_decoder(tmp_path / "decoder")
    rows = [*lettered(80, 1), {"text": "q", "labels": ["new"]}]
    train, held_out = (
        write_jsonl(tmp_path / "train.jsonl", lettered(400, 0)),
        write_jsonl(tmp_path / "eval.jsonl", rows),
    )
    recipe = TextClassification(model=model, train=train, eval=held_out, tune_thresholds=kind == "without" or None)
    config = acctrain.TrainConfig(
        output_dir=tmp_path / "run", steps=40, lr=2e-3, ema_decay=0.5, eval_every=10, best_metric="max:eval/macro_f1"
    )
    metrics = acctrain.train(recipe, config).metrics
    assert (len(recipe.reading.examples.train), len(recipe.reading.tuning)) == (360, 40)
    assert recipe.reading.task.thresholds.any()
    assert not {*recipe.reading.examples.train.rows} & {*recipe.reading.tuning.rows}

    thresholds = json.loads((tmp_path / "run/model/acctrain.json").read_text()).get("thresholds")
    assert bool(thresholds) == (kind == "without")
    above = dict(zip("abc", thresholds or [0.5] * 3, strict=True))
    answers = pipeline("text-classification", str(tmp_path / "run/model"), top_k=None)([row["text"] for row in rows])
    chosen = [[own["label"] for own in answer if own["score"] > above[own["label"]]] for answer in answers]
    assert [row["predicted_labels"] for row in predicted(tmp_path / "run", held_out, tmp_path)] == chosen
    true, found = (
        [[name in own for name in (*"abc", "new")] for own in side]
        for side in ([row["labels"] for row in rows], chosen)
    )
    for average in ("micro", "macro"):
        assert metrics[f"eval/{average}_f1"] == pytest.approx(f1_score(true, found, average=average, zero_division=0))
    assert metrics["eval/micro_f1"] > 0.8
    assert tables_of(tmp_path / "run")["Most confident mistakes"][0]["label"] == "new"


@pytest.mark.parametrize("kind", ["with a bias", "without"])
def test_regression_is_exported_in_its_own_units(encoder, tmp_path, kind):
    model = encoder if kind == "with a bias" else save_decoder(tmp_path / "decoder")
    rows = [(row["text"], 1000 + 500.5 * len(row["labels"]) + number) for number, row in enumerate(lettered(260, 0))]
    train, held_out = (
        write_csv(tmp_path / f"{n}.csv", [("text", "score"), *part]) for n, part in enumerate((rows[60:], rows[:60]))
    )
    config = acctrain.TrainConfig(output_dir=tmp_path / "run", steps=80, lr=2e-3)
    metrics = acctrain.train(TextClassification(model=model, train=train, eval=held_out), config).metrics
    texts, true = zip(*rows[:60], strict=True)
    scores = [answer["score"] for answer in pipeline("text-classification", str(tmp_path / "run/model"))(list(texts))]
    assert [row["predicted_score"] for row in predicted(tmp_path / "run", held_out, tmp_path)] == pytest.approx(
        scores, rel=1e-4
    )
    assert metrics["eval/pearson"] == pytest.approx(pearsonr(true, scores)[0], abs=1e-4)
    assert metrics["eval/spearman"] == pytest.approx(spearmanr(true, scores)[0], abs=1e-3)
    assert metrics["eval/mae"] == pytest.approx(np.abs(np.subtract(true, scores)).mean(), rel=1e-3)
    assert metrics["eval/pearson"] > 0.7
    assert len(tables_of(tmp_path / "run")["Largest errors"]) == 20


def test_predict_joins_labels_and_columns_as_training_did(encoder, tmp_path, capsys):
    rows = [(row["text"][:4], row["text"][4:], "#".join(row["labels"])) for row in lettered(100, 0) if row["labels"]]
    source = write_csv(tmp_path / "a.csv", [("title", "body", "labels"), *rows])
    recipe = TextClassification(model=encoder, train=source, text_column="{title}{body}")
    acctrain.train(recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=80, lr=3e-3))
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "run"), source]) == 0
    output = capsys.readouterr()
    found = [
        {*row["predicted_labels"].split("#")} == {*row["labels"].split("#")}
        for row in csv.DictReader(output.out.splitlines())
    ]
    assert (np.mean(found) > 0.8, output.err) == (True, "")
    command = ["predict", str(tmp_path / "run"), write_csv(tmp_path / "b.csv", [("body",), ("abc",)])]
    assert main(command) == 2
    assert re.search("trained on the text '{title}{body}'.*no column 'title'.*--text-column", capsys.readouterr().err)
    assert main([*command, "--text-column", "body"]) == 0


@pytest.mark.parametrize("how", ["accelerate", "fsdp"])
def test_multi_label_gives_the_same_model_and_thresholds_on_two_processes(encoder, tmp_path, how):
    words = [
        "text-classification",
        "--recipe.model",
        encoder,
        "--recipe.train",
        write_jsonl(tmp_path / "a.jsonl", lettered(300, 0)),
    ]
    words += ["--recipe.class_weights", "balanced", "--steps", "6", "--precision", "fp32", "--lr", "1e-4"]
    assert main(["train", *words, "--output-dir", str(tmp_path / "one")]) == 0
    run(*launcher(how), TRAIN, *words, "--output-dir", tmp_path / "two")
    one, two = ({k: v for k, v in exported(tmp_path / name).items() if "key.bias" not in k} for name in ("one", "two"))
    assert_close(two, one)  # but for a bias that has no gradient beyond rounding, which Adam scales up
    assert result_of(tmp_path / "two")["metrics"] == pytest.approx(result_of(tmp_path / "one")["metrics"], rel=1e-4)


@pytest.mark.parametrize("cell", ["n/a", "#DIV/0!", "2"])
def test_one_bad_cell_does_not_hide_a_label_s_column(read, tmp_path, cell):
    rows = [(text, *(int(label in own) for label in "abc")) for text, own in ROWS]
    with pytest.raises(UsageError, match="line 8, column 'a': expected 1 or 0"):
        read(write_csv(tmp_path / "a.csv", [("text", *"abc"), *rows, ("seven", cell, 0, 1)]))


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["[0]", "[ 1 12]", "[12  0]"], {"0": 2, "1": 1, "12": 2}),
        (["[0. 1. 1.]", "[1. 0. 0.]", "[]"], {"0": 1, "1": 1, "2": 1}),
        (["[true, false]", "[true, true]"], {"0": 2, "1": 1}),
        (["[0]", "[1]", "[0, 1]"], {"0": 2, "1": 2}),
        (["""["kid's" 'toys']""", "[np.str_('toys')]"], {"kid's": 1, "toys": 2}),
    ],
)
def test_lists_as_numpy_and_others_print_them(read, tmp_path, cells, labels):
    assert (
        read(write_csv(tmp_path / "a.csv", [("text", "labels"), *(("x", cell) for cell in cells)])).describe()["labels"]
        == labels
    )


def test_codes_with_a_point_stay_classes_under_a_name_that_says_so():
    codes = cells(*(f"{chapter}.{section}" for chapter in range(1, 7) for section in range(1, 6)), times=20)
    assert [choose(codes, "auto", None, name).task for name in ("category", "score")] == ["single-label", "regression"]


def test_folders_and_text_files_of_tables_stay_tables(read, tmp_path):
    for year in ("2020", "2021"):
        for folder in ("noted", "bare"):
            (tmp_path / folder / year).mkdir(parents=True)
        write_csv(tmp_path / "noted" / year / "part.csv", [("text", "label"), "xa", "yb"])
        (tmp_path / "noted" / year / "notes").write_text("A note.")
        (tmp_path / "bare" / year / "part.txt").write_text("x\ta\ny\tb\n")
    (tmp_path / "headed.txt").write_text("label\ttext\n" + "__label__a\tx\n__label__b\ty\n" * 2)
    assert read(tmp_path / "noted").describe()["labels"] == {"a": 2, "b": 2}
    assert read(tmp_path / "bare", header=False, text_column=1, label_column=2).describe()["labels"] == {"a": 2, "b": 2}
    assert read(tmp_path / "headed.txt").describe()["labels"] == {"__label__a": 2, "__label__b": 2}


def test_what_a_folder_of_classes_leaves_out_is_counted(read, tmp_path, caplog):
    for name in (
        "a/1.eml",
        "a/license_question.txt",
        "b/0002.7c53336b37003a9286aba55d2945844c",
        "b/x.png",
        "unsup/3.txt",
    ):
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text("words")
    assert read(tmp_path / "train").describe()["labels"] == {"a": 2, "b": 1}
    assert re.search(
        "Dropped 1 row with a blank label.*unsup.*Dropped 1 row with a blank text.*x.png", caplog.text, re.DOTALL
    )
