"""A file that is given to the wrong recipe gets a message that names the right one."""

import re

import pytest
from PIL import Image
from tiny_models import write_csv, write_jsonl

from acctrain import UsageError
from acctrain.cli.recipes import BUILT_IN, load_recipe_class
from acctrain.files import open_table
from acctrain.recipes.common.detection import kind_of

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
ROWS = {
    "tokens": ({"tokens": ["a", "b"], "ner_tags": ["O", "B-X"]}, "token-classification"),
    "triplets": ({"anchor": "a", "positive": "b", "negative": "c"}, "embedding or reranker"),
    "translations": ({"translation": {"en": "a", "de": "b"}}, "seq2seq"),
    "spoken": ({"file_name": "a.wav", "transcription": "a"}, "speech-recognition"),
    "ranked": ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference"),
    "chats": ({"messages": CHAT}, "causal-lm"),
}


def recipe(task, **fields):
    return load_recipe_class(task)(**fields)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    found = {write_jsonl(folder / f"{name}.jsonl", [row] * 3): task for name, (row, task) in ROWS.items()}
    for name in ("tags.conll", "tags.txt", "tags.annotated"):
        (folder / name).write_text("Ada\tB-PER\nwrote\tO\nit\tO\n\n" * 5)
        found[str(folder / name)] = "token-classification"
    for label in "ab":
        (folder / "photos" / label).mkdir(parents=True)
        Image.new("L", (8, 8)).save(folder / "photos" / label / "1.png")
    paths = write_csv(folder / "paths.csv", [("file", "label"), ("photos/a/1.png", "a"), ("photos/b/1.png", "b")])
    return found | dict.fromkeys([paths, str(folder / "photos")], "image-classification")


@pytest.mark.parametrize("task", [task for task in BUILT_IN if task != "digits"])
def test_a_refusal_names_the_right_recipe(files, task, encoder):
    for file, right in files.items():
        if task not in right.split() and (task, right) != ("grpo", "causal-lm"):
            with pytest.raises(UsageError, match=f"^{re.escape(file)} seems to hold .* for the recipe {right}\\."):
                recipe(task, train=file, model=encoder).build_data()


def test_the_right_recipe_s_refusals_name_no_other(files):
    for file, right in files.items():
        fields = {"source_language": "en"} if right == "seq2seq" else {}
        with pytest.raises(UsageError, match=r"^Cannot load the model"):
            recipe(right.split()[-1], train=file, model="/no/such/model", **fields).build_data()


def test_a_refusal_of_the_model_does_not_blame_the_file(tmp_path):
    file = write_csv(tmp_path / "a.csv", [("text", "label"), ("It works", "good")])
    with pytest.raises(UsageError, match=r"^Cannot load the model"):
        recipe("causal-lm", train=file, model="/no/such/model", text_column="text").build_data()


@pytest.mark.parametrize("named", [None, "text"])
def test_a_file_that_can_be_misread_gets_a_warning_unless_a_column_is_named(tmp_path, decoder, caplog, named):
    file = write_jsonl(tmp_path / "spans.jsonl", [{"text": "Ada wrote it", "label": [[0, 3, "PER"]]}] * 3)
    recipe("causal-lm", train=file, model=decoder, text_column=named).build_data()
    assert ("for the recipe token-classification. causal-lm reads only its 'text'" in caplog.text) == (named is None)


TAGGING, LABELLING = {"token-classification"}, {"text-classification", "embedding"}


@pytest.mark.parametrize(
    "rows, recipes",
    [
        ([{"text": "Ada left", "labels": "B-PER O"}], TAGGING),
        ([{"text": "Ada left it", "labels": ["NOUN", "VERB", "PRON"]}], TAGGING),
        ([{"sentence": 1, "word": "Ada", "label": "B-PER"}, {"sentence": 1, "word": "left", "label": "O"}], TAGGING),
        ([{"text": "no", "label": []}] * 60 + [{"text": "Ada", "label": [[0, 3, "PER"]]}], TAGGING),
        ([{"text": "no", "label": []}] * 600 + [{"text": "Ada", "label": [[0, 3, "PER"]]}], set()),
        ([{"text": "to Rome", "intent": "book", "entities": [[3, 7, "LOC"]]}], TAGGING | LABELLING),
        ([{"question": "a", "answer": "b", "category": "c"}], {"causal-lm", "grpo", "seq2seq", "reranker", *LABELLING}),
        ([{"image": "a.png", "text": "a cat", "label": "cat"}], {"image-classification", *LABELLING}),
        ([{"text": "I liked it", "label": "very very good"}, {"text": "I did not", "label": "bad"}], LABELLING),
    ],
)
def test_a_file_is_for_every_recipe_that_makes_sense_of_it(tmp_path, rows, recipes):
    kind = kind_of(open_table(write_jsonl(tmp_path / "a.jsonl", rows * 2)), None)
    assert set(kind.recipes if kind else ()) == recipes


def test_conll_with_faults_is_not_taken_for_prose(tmp_path):
    (tmp_path / "a.txt").write_text("Ada B-PER\nleft\nit\nnow\n")
    (tmp_path / "b.txt").write_text("Some prose, as people write it.\n")
    assert kind_of(open_table(tmp_path / "a.txt"), None) is None
    assert kind_of(open_table(tmp_path / "b.txt"), None).advised == ("causal-lm",)
