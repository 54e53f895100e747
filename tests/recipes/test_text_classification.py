"""The text-classification recipe, from a file to predictions."""

import argparse
import csv
import json
import pickle
import random
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import accuracy_score, f1_score
from tiny_models import save_encoder, write_csv
from transformers import pipeline

import acctrain
from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli import predict as predict_command
from acctrain.recipes import TextClassification

HEADER = ("text", "label")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), dropout=0.1)


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder / "acctrain"


@pytest.fixture
def read(encoder, tmp_path):
    def read(rows, header=HEADER, name="train.csv", **fields):
        recipe = TextClassification(model=encoder, train=write_csv(tmp_path / name, [header, *rows]), **fields)
        return recipe, recipe.build_data()

    return read


def letter_rows(count, seed):
    """The label says which letters the text is made of, but for one row in eight."""
    rng = random.Random(seed)
    kinds = ["abcd", "mnop", "wxyz"]
    return [
        ("".join(rng.choices(kinds[row % 3], k=rng.randint(6, 30))), kinds[(row + (row % 8 == 0)) % 3])
        for row in range(count)
    ]


def predict(*arguments):
    parser = argparse.ArgumentParser()
    predict_command.add_arguments(parser)
    predict_command.run(parser.parse_args(list(map(str, arguments))))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("classifier")
    held_out = [*letter_rows(40, seed=1), ("hhhh", "new")]
    recipe = TextClassification(
        model=encoder,
        train=write_csv(folder / "train.csv", [HEADER, *letter_rows(120, seed=0)]),
        eval=write_csv(folder / "eval.csv", [HEADER, *held_out]),
    )
    config = acctrain.TrainConfig(output_dir=folder / "run", epochs=4, lr=3e-3, precision="fp32")
    return folder / "run", recipe, acctrain.Trainer(recipe, config).fit(), held_out


def test_the_reported_scores_are_those_of_the_export_in_a_stock_pipeline(run):
    folder, _, result, held_out = run
    texts, true = zip(*held_out, strict=True)
    predicted = [answer["label"] for answer in pipeline("text-classification", str(folder / "model"))(list(texts))]
    assert result.metrics["eval/accuracy"] == pytest.approx(accuracy_score(true, predicted))
    assert result.metrics["eval/macro_f1"] == pytest.approx(f1_score(true, predicted, average="macro"))
    assert result.metrics["eval/accuracy"] > 0.75


def test_the_tables_name_the_mistakes(read, tmp_path):
    rows = [("one", "a"), ("two", "b"), ("three", "b")]
    recipe, _ = read(rows, eval=write_csv(tmp_path / "eval.csv", [HEADER, *rows]))
    tables = recipe.summarize({"predicted": torch.tensor([1, 1, 0]), "confidence": torch.tensor([0.5, 1, 0.75])})
    assert tables["Scores by class"][1] == {"label": "b", "examples": 2, "precision": 0.5, "recall": 0.5, "f1": 0.5}
    assert tables["Commonest confusions"][0] == {"label": "a", "predicted": "b", "examples": 1}
    assert [mistake["text"] for mistake in tables["Most confident mistakes"]] == ["three", "one"]


def test_predict_keeps_the_rows_and_agrees_with_the_pipeline(run, tmp_path):
    texts = ["wxyzzy" * 40, "=abcd", "", "mnop"]
    source = write_csv(tmp_path / "new.csv", [("confidence", "text"), *((f"0{n}", t) for n, t in enumerate(texts))])
    predict(run[0], source, "--output", tmp_path / "out.csv")
    rows = read_csv(tmp_path / "out.csv")
    assert list(rows[0]) == ["confidence", "text", "predicted_label", "confidence_"]
    assert [row["confidence"] for row in rows] == ["00", "01", "02", "03"]
    assert (rows[1]["text"], rows[2]["predicted_label"]) == ("'=abcd", "")
    classify = pipeline("text-classification", str(run[0] / "model"), truncation=True)
    texts[0] = texts[0][:79] + texts[0][-79:]  # With its two special tokens, this fills the model's 160.
    for index in (0, 1, 3):
        (expected,) = classify(texts[index])
        assert rows[index]["predicted_label"] == expected["label"]
        assert float(rows[index]["confidence_"]) == pytest.approx(expected["score"], abs=1e-4)


def test_predict_takes_lines_of_text_and_prints_csv(run, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("abcdabcd\nwxyzwxyz\n")
    predict(run[0] / "model", tmp_path / "lines.txt")
    assert [row["predicted_label"] for row in csv.DictReader(capsys.readouterr().out.splitlines())] == ["abcd", "wxyz"]


def test_predictions_line_up_with_an_input_that_has_empty_rows(run, tmp_path, capsys):
    (tmp_path / "gaps.csv").write_text("id,text\n1,abcd\n,\n\n4,wxyz\n,\n")
    predict(run[0], tmp_path / "gaps.csv")
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["id"] + row["predicted_label"] for row in rows] == ["1abcd", "", "", "4wxyz", ""]


def test_predict_refuses_to_overwrite_its_input_or_to_guess(run, tmp_path):
    source = write_csv(tmp_path / "new.csv", [("text",), ("abcd",)])
    with pytest.raises(UsageError, match="is the input"):
        predict(run[0], tmp_path / "*.csv", "--output", source)
    with pytest.raises(UsageError, match="holds no model"):
        predict(tmp_path, source)
    with pytest.raises(UsageError, match="no use for --prompt-column"):
        predict(run[0], source, "--prompt-column", "text")
    with pytest.raises(UsageError, match="--text-column"):
        predict(run[0], write_csv(tmp_path / "odd.csv", [("a", "b"), ("x", "y")]))
    assert read_csv(tmp_path / "new.csv") == [{"text": "abcd"}]


def test_pairs_are_trained_and_predicted_with_their_token_types(read, tmp_path):
    rows = [("ab", "cde", "yes"), ("fg", "h", "no")]
    recipe, data = read(rows, header=("premise", "hypothesis", "label"))
    assert data.train[0].marks.tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    recipe.export(recipe.build_model(), tmp_path / "model")
    predict(tmp_path / "model", tmp_path / "train.csv", "-o", tmp_path / "out.csv")
    expected = pipeline("text-classification", str(tmp_path / "model"))({"text": "ab", "text_pair": "cde"})
    assert float(read_csv(tmp_path / "out.csv")[0]["confidence"]) == pytest.approx(expected["score"], abs=1e-4)


def test_spellings_are_merged_with_a_warning_unless_kept_apart(read, caplog):
    rows = [("a", "Card"), ("b", "card"), ("c", "card "), ("d", "card"), ("e", "refund")]
    assert read(rows)[0].describe()["labels"] == {"card": 4, "refund": 1}
    assert "'Card' = 'card' = 'card '" in caplog.text
    assert "--recipe.merge_labels false" in caplog.text
    assert len(read(rows, merge_labels=False)[0].describe()["labels"]) == 4


def test_labels_and_texts_stay_as_typed(read):
    labels = ["01", "1", "1.1", "1.10", "None", "N/A"]
    facts = read([("null", label) for label in labels])[0].describe()
    assert facts["labels"] == dict.fromkeys(labels, 1)
    assert facts["example"] == "<start>null<eos> -> [[01]]"
    assert facts["duplicates"] == 5


def test_every_row_is_accounted_for_and_a_cache_hit_warns_again(read, caplog, monkeypatch):
    rows = [("a", "0"), ("b" * 50, "1"), ("c",), (" ", "1")]
    for _ in range(2):
        caplog.clear()
        recipe, data = read(rows, max_length=20)
        facts = recipe.describe()
        assert (facts["rows"], facts["dropped"], facts["truncated"], len(data.train)) == (4, 2, 1, 2)
        assert data.eval is None
        assert (len(data.train[1].ids), data.train[1].ids[-1]) == (20, 2)
        for words in ("blank label", "line 4", "line 5", "to 20 tokens", "under 2 fields", "too few examples"):
            assert words in caplog.text
        monkeypatch.setattr("acctrain.hf.text_model.encode_labelled", None)


def test_the_split_is_stratified_and_keeps_repeats_and_lone_examples_for_training(read):
    rows = [(f"{label}{row}", label) for label, count in {"a": 140, "b": 50, "c": 1}.items() for row in range(count)]
    recipe, data = read([*rows, *[("again", "a")] * 9])
    assert Counter(data.eval.labels.tolist()) == {0: 15, 1: 5}
    assert sorted([*data.train.rows, *data.eval.rows]) == list(range(200))
    assert recipe.describe()["overlap"] == 0
    assert data.eval.rows[:15].tolist() != list(range(15))
    assert read(rows, eval_fraction=0.99)[0].describe()["labels"] == {"a": 1, "b": 1, "c": 1}
    assert read(rows, eval_fraction=0)[1].eval is None


def test_the_fingerprint_follows_the_content_and_not_the_path(read):
    rows = letter_rows(30, seed=0)
    first, moved = read(rows)[1], read(rows, name="moved.csv")[1]
    assert (first.fingerprint, first.eval.rows.tolist()) == (moved.fingerprint, moved.eval.rows.tolist())
    changed = read([("different", rows[0][1]), *rows[1:]], eval_fraction=0)[1]
    assert len(changed.train[0].ids) == len("different") + 2
    others = [changed, read(rows, max_length=16)[1], read(rows, eval_fraction=0.5)[1], read(rows, eval_fraction=0)[1]]
    assert len({data.fingerprint for data in [first, *others]}) == 5


def test_a_dataset_pickles_without_its_tokens(read):
    dataset = read([("x" * 150, "a"), ("y" * 150, "b")] * 9)[1].train
    assert len(pickle.dumps(dataset)) < 18 * 150
    assert pickle.loads(pickle.dumps(dataset))[1].ids.tolist() == dataset[1].ids.tolist()


@pytest.mark.parametrize(
    ("rows", "fields", "message"),
    [
        ([("a", "x"), ("b", "X")], {}, "at least two"),
        ([("a", ""), ("b", "")], {}, "no usable row"),
        ([("a", "x")], {"text_column": 2}, "cannot be both"),
        ([("a", "x")], {"max_length": 161}, "at most 160"),
        ([("a", "x")], {"eval_fraction": 1}, "eval_fraction"),
    ],
)
def test_bad_input_is_refused(read, rows, fields, message):
    with pytest.raises(UsageError, match=message):
        read(rows, **fields)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Cannot load the model"):
        TextClassification(model=str(tmp_path), train=write_csv(tmp_path / "a.csv", [HEADER, "ab"])).build_data()


def test_only_the_output_layer_gets_the_higher_rate(read):
    recipe, _ = read(letter_rows(6, seed=0))
    model = recipe.build_model()
    groups = recipe.build_optimizer(model, acctrain.TrainConfig(lr=1e-4)).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert rates[parameter] == pytest.approx(3e-3 if name.startswith("classifier.") else 1e-4)


@pytest.mark.parametrize(("fault", "message"), [("prefixed", "lacks .* of the weights"), ("truncated", "Cannot load")])
def test_weights_that_do_not_load_are_refused(tmp_path, fault, message):
    folder = save_encoder(tmp_path / "model")
    weights = tmp_path / "model/model.safetensors"
    if fault == "prefixed":
        save_file({f"module.{name}": value.clone() for name, value in load_file(weights).items()}, weights)
    else:
        weights.write_bytes(weights.read_bytes()[:-100])
    recipe = TextClassification(model=folder, train=write_csv(tmp_path / "train.csv", [HEADER, ("a", "x"), ("b", "y")]))
    recipe.build_data()
    with pytest.raises(UsageError, match=message):
        recipe.build_model()


def test_an_export_never_takes_its_label_names_from_changed_data(read, tmp_path):
    config = acctrain.TrainConfig(output_dir=tmp_path / "run", steps=1)
    acctrain.train(read([("a", "card"), ("b", "refund")])[0], config)
    with pytest.raises(UsageError, match="training data has changed"):
        acctrain.Trainer(read([("a", "visa card"), ("b", "refund")])[0], config).save_model(tmp_path / "again")


@pytest.mark.parametrize("fields", [{}, {"eval_fraction": 0}])
def test_evaluate_scores_a_new_file_as_transformers_does(encoder, tmp_path, capsys, fields):
    recipe = TextClassification(
        model=encoder, train=write_csv(tmp_path / "train.csv", [HEADER, *letter_rows(60, 0)]), **fields
    )
    acctrain.train(recipe, acctrain.TrainConfig(output_dir=tmp_path / "run", steps=20, lr=3e-3))
    rows = [(text, label) for text, label in letter_rows(40, seed=5) if label != "abcd"] + [("hhhh", "new")]
    file = write_csv(tmp_path / "new.csv", [("Team", "Body"), *((label.upper(), text) for text, label in rows)])
    capsys.readouterr()
    assert (
        main(["evaluate", str(tmp_path / "run"), file, "--json", "--recipe.label_column=team", "--text-column=2"]) == 0
    )
    output = capsys.readouterr()
    answers = pipeline("text-classification", str(tmp_path / "run/model"))([text for text, _ in rows])
    expected = accuracy_score([label for _, label in rows], [answer["label"] for answer in answers])
    assert json.loads(output.out)["eval/accuracy"] == pytest.approx(expected)
    assert "Labels seen only in evaluation: 'NEW'" in output.err
    assert main(["evaluate", str(tmp_path / "run"), file, "--recipe.prompt_column", "2"]) == 2
