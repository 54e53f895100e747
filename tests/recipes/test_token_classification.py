"""The `token-classification` recipe, against seqeval, transformers' padded pass and its pipeline."""

import functools
import json
import random
import re
import string
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import stand_in
import torch
import torch.nn.functional as F
import transformers
from harness import assert_identical, assert_same_model, exported, on_ranks
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from seqeval.metrics.sequence_labeling import get_entities
from tiny_models import save_encoder, tiny_config, write_csv, write_jsonl
from tokenizers import pre_tokenizers
from toys import StopAt, fit

from acctrain import UsageError
from acctrain.cli import main
from acctrain.cli.predict import predict
from acctrain.errors import collecting_warnings
from acctrain.recipes import TokenClassification
from acctrain.recipes.token_classification import windows
from acctrain.recipes.token_classification.examples import UNSCORED, text_of
from acctrain.recipes.token_classification.reading import Text
from acctrain.recipes.token_classification.recipe import texts_of
from acctrain.recipes.token_classification.scores import score_entities
from acctrain.recipes.token_classification.tags import chunks, parse_tag
from acctrain.recipes.token_classification.windows import tokenize, windows_of

pytestmark = pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")

NAMES = {"PER": [["ADA"], ["BEA", "ABE"], ["DEB"]], "LOC": [["XYZ"], ["WU", "ZUX"], ["YUX"]]}


def sentences(count, seed=0):
    chance, rows = random.Random(seed), []
    for _ in range(count):
        tokens, tags = [], []
        for _ in range(chance.randint(1, 3)):
            label = chance.choice([*NAMES])
            filler, name = chance.choices(["in", "to", "met", "is", "on"], k=2), chance.choice(NAMES[label])
            tokens += filler + name
            tags += ["O", "O", f"B-{label}", *[f"I-{label}"] * (len(name) - 1)]
        rows.append({"tokens": tokens, "tags": tags})
    return rows


def write_conll(path, rows):
    blocks = ("".join(f"{a}\t{b}\n" for a, b in zip(row["tokens"], row["tags"], strict=True)) for row in rows)
    path.write_text("\n".join(blocks))
    return str(path)


def save_model(folder, kind):
    """With the family's own kind of tokenizer, and a piece for each character."""
    if kind == "bert":
        pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *string.ascii_letters, *",."]
        pieces += [f"##{letter}" for letter in string.ascii_letters]
        tokenizer = transformers.BertTokenizer({one: n for n, one in enumerate(pieces)}, do_lower_case=False)
    elif kind == "xlm-roberta":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "▁", *string.ascii_letters, *",.()"]
        pieces += [f"▁{letter}" for letter in string.ascii_letters]
        tokenizer = transformers.XLMRobertaTokenizer([(one, -1.0) for one in pieces])
    else:
        merges = [("Ġ", letter) for letter in string.ascii_letters]
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        pieces += map("".join, merges)
        tokenizer = transformers.RobertaTokenizer({one: n for n, one in enumerate(pieces)}, merges)
    config = tiny_config(kind)
    config.vocab_size = len(tokenizer)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def roberta(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("roberta"), "roberta")


def read(model, train, **fields):
    """Each text's entities as (text, label), and the warnings."""
    recipe = TokenClassification(model=model, train=str(train), eval_fraction=0, **fields)
    with collecting_warnings("acctrain") as warnings:
        recipe.build_data()
    texts = texts_of(recipe.reading.examples.train)
    return [[(text[start:end], label) for start, end, label in entities] for text, entities in texts], warnings


def predicted(run, source, **columns):
    predict(run / "model", source, run / "answers.jsonl", **columns)
    return [json.loads(line) for line in (run / "answers.jsonl").read_text().splitlines()]


# Tags and scores


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from(["BI", "I", "BIES"]))
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")
def test_scores_are_seqeval_s(data, prefixes):
    tag = st.sampled_from(["O", "O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("A", "b-c"))])
    pairs = data.draw(st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=8), min_size=1, max_size=5))
    gold, guessed = ([[pair[side] for pair in one] for one in pairs] for side in (0, 1))
    entities = [[[*chunks(map(parse_tag, tags))] for tags in side] for side in (gold, guessed)]
    assert [[(label, a, b - 1) for a, b, label in one] for one in entities[0]] == [*map(get_entities, gold)]
    scores = score_entities(("x" * 8, own, dict.fromkeys(other, 1.0)) for own, other in zip(*entities, strict=True))
    for name in ("f1", "precision", "recall"):
        assert scores[name] == pytest.approx(getattr(seqeval, f"{name}_score")(gold, guessed))


TOKENS, FOUND = ["Ada", "Lee", "saw", "Rome"], [("Ada Lee", "PER"), ("Rome", "LOC")]


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER O B-LOC",
        "I-PER I-PER O I-LOC",
        "B-PER L-PER O U-LOC",
        "B-PER E-PER O S-LOC",
        "PER PER O LOC",
        "PER_B PER_I O LOC_B",
    ],
)
def test_every_scheme_gives_the_same_entities(roberta, tmp_path, tags):
    assert read(roberta, write_conll(tmp_path / "a.txt", [{"tokens": TOKENS, "tags": tags.split()}])) == ([FOUND], [])


def test_a_bare_name_may_start_like_a_prefix(roberta, tmp_path):
    rows = [{"tokens": TOKENS, "tags": ["PER", "PER", "O", "E-MAIL"]}]
    assert read(roberta, write_conll(tmp_path / "a.txt", rows))[0] == [[FOUND[0], ("Rome", "E-MAIL")]]


def test_spaces_around_tokens_and_labels_do_not_count(roberta, tmp_path):
    row = {"tokens": [f" {token} " for token in TOKENS], "tags": ["B- PER", "I-PER ", "O", "B-LOC"]}
    assert read(roberta, write_jsonl(tmp_path / "a.jsonl", [row] * 2)) == ([FOUND] * 2, [])


@pytest.mark.parametrize(
    "tokens, tags, message",
    [
        ("a b c", "B-X Other Other", "token 2: 'b' has the tag 'Other'. Give it O"),
        ("[a, b, c]", "[B-X, O, O]", "token 1: .* Write a list as JSON"),
        ("a, b, c", "O, O, O", "token 1: .* Write a list as JSON"),
        ("a b", "O B-X|B-Y", "token 2: .* one tag"),
    ],
)
def test_tags_of_no_scheme_are_not_learnt_as_labels(roberta, tmp_path, tokens, tags, message):
    with pytest.raises(UsageError, match=f"a.csv, line 2, {message}"):
        read(roberta, write_csv(tmp_path / "a.csv", [["tokens", "tags"], [tokens, tags]]))


def test_labels_that_look_alike_and_texts_of_one_token_are_named(roberta, tmp_path):
    path = write_csv(tmp_path / "a.csv", [["form", "pos"], ["Ada", "Noun"], ["Lee", "NOUN"]])
    lone, alike = read(roberta, path, tokens_column="form", tags_column="pos")[1]
    assert "each text in 'form' is one token" in lone and "'NOUN' and 'Noun'" in alike


def test_lists_in_cells_and_class_labels(roberta, tmp_path):
    tags = ["B-PER", "I-PER", "O", "B-LOC"]
    for number, spell in enumerate((str, json.dumps, " ".join, np.array)):
        rows = [["words", "labels"], [spell(TOKENS), spell(tags)]]
        assert read(roberta, write_csv(tmp_path / f"{number}.csv", rows)) == ([FOUND], [])
    rows = [["text", "labels"], [" ".join(TOKENS), " ".join(tags)]]
    assert read(roberta, write_csv(tmp_path / "text.csv", rows)) == ([FOUND], [])
    numbered = datasets.Dataset.from_dict({"tokens": [TOKENS], "pos_tags": [[1] * 4], "ner_tags": [[0, 1, 2, 3]]})
    numbered.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=tags))).to_parquet(tmp_path / "a.parquet")
    assert read(roberta, tmp_path / "a.parquet") == ([FOUND], [])


TEXT, SPANS = "Ada Lee saw Rome.", [[0, 7, "PER"], [12, 16, "LOC"]]


def objects(start="start", end="end"):
    return [{start: first, end: last, "label": label} for first, last, label in SPANS]


STUDIO = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS]
EXPORTS = {
    "doccano": [{"id": 1, "text": TEXT, "label": SPANS, "Comments": []}],
    "doccano with relations": [{"text": TEXT, "entities": objects("start_offset", "end_offset"), "relations": []}],
    "label studio": [
        {"data": {"text": TEXT}, "annotations": [{"result": [{"type": "labels", "value": one} for one in STUDIO]}]},
        {"data": {"text": "not opened"}, "annotations": []},
        {"data": {"text": "skipped"}, "annotations": [{"result": [], "was_cancelled": True}]},
    ],
    "label studio's minimal": [{"text": TEXT, "label": STUDIO, "annotator": 1}],
    "prodigy": [
        {"text": TEXT, "tokens": [{"text": "Ada", "id": 0}], "spans": objects(), "answer": "accept"},
        {"text": TEXT, "spans": [], "answer": "reject"},
    ],
    "with the quoted text": [{"text": TEXT, "entities": [[a, b, TEXT[a:b], label] for a, b, label in SPANS]}],
    "spacy's documents": [{"text": TEXT, "ents": objects(), "tokens": [{"id": 0, "start": 0, "end": 3}]}],
    "spacy's pairs": [[TEXT, {"entities": SPANS}]],
    "spacy's pairs, wrapped": {"classes": ["PER", "LOC"], "annotations": [[TEXT, {"entities": SPANS}], None]},
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_each_tool_s_export(roberta, tmp_path, tool):
    (tmp_path / "a.json").write_text(json.dumps(EXPORTS[tool]))
    entities, warnings = read(roberta, tmp_path / "a.json")
    assert entities == [FOUND]
    assert [warning.startswith("Dropped") for warning in warnings] == [True] * (tool in ("label studio", "prodigy"))


def test_a_rejected_span_is_left_out(roberta, tmp_path):
    row = {"text": TEXT, "spans": [objects()[0] | {"answer": "accept"}, objects()[1] | {"answer": "reject"}]}
    entities, (warning,) = read(roberta, write_jsonl(tmp_path / "a.jsonl", [row, row]))
    assert entities[0] == FOUND[:1] and "rejected" in warning


def test_a_text_without_entities_under_data_is_kept(roberta, tmp_path):
    rows = [{"data": {"text": TEXT, "ents": spans}} for spans in (SPANS, [])]
    assert read(roberta, write_jsonl(tmp_path / "a.jsonl", rows), spans_column="data.ents") == ([FOUND, []], [])


def test_offsets_that_count_an_emoji_twice(roberta, tmp_path):
    row = {"text": "😀 Ada left", "label": [{"start": 3, "end": 6, "text": "Ada", "labels": ["PER"]}]}
    entities, (warning,) = read(roberta, write_jsonl(tmp_path / "a.jsonl", [row, row]))
    assert entities[0] == [("Ada", "PER")] and "emoji" in warning


GOOD = {"tokens": ["a", "b"], "tags": ["B-X", "I-X"]}, {"text": TEXT, "spans": SPANS}


@pytest.mark.parametrize(
    "row, message",
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "line 2 has 2 in 'tokens', but 1 in 'tags'"),
        ({"tokens": ["a", "b"], "tags": [0, 1]}, "line 2, token 1: 'a' has the tag '0'. A number"),
        ({"tokens": ["a", "b"], "tags": ["O", "X"]}, "line 2, token 2: 'b' has the tag 'X'"),
        ({"tokens": ["a", "b"], "tags": ["O", None]}, "line 2, token 2: 'b' has no tag"),
        ({"tokens": [["a"]], "tags": ["O"]}, "line 2, column 'tokens': expected a list of texts"),
        ({"text": TEXT, "spans": [[12, 18, "LOC"]]}, "line 2: the span from 12 to 18 is outside"),
        ({"text": TEXT, "spans": [[-1, 3, "LOC"]]}, "line 2: the span from -1 to 3 is outside"),
        ({"text": TEXT, "spans": [[3, 4, "LOC"]]}, "line 2: the span from 3 to 4 is blank"),
        ({"text": TEXT, "spans": [[0, 3]]}, "line 2: expected a list of spans"),
        ({"text": TEXT, "spans": {"PER": [[0, 3]], "LOC": []}}, "line 2: expected a list of spans"),
        ({"text": TEXT, "spans": "PER"}, "line 2: expected a list of spans"),
        ({"text": TEXT, "spans": [STUDIO[1] | {"start": 11, "end": 15}]}, "line 2: .* quotes 'Rome', but .* ' Rom'"),
    ],
)
def test_bad_rows_are_refused_with_their_line(roberta, tmp_path, row, message):
    with pytest.raises(UsageError, match=f"a.jsonl, {message}"):
        read(roberta, write_jsonl(tmp_path / "a.jsonl", [GOOD["text" in row], row]))


def test_a_bad_tag_in_conll_is_named_by_its_own_line(roberta, tmp_path):
    with pytest.raises(UsageError, match=r"a\.conll, line 5: 'b' has the tag 'BX'"):
        read(roberta, write_conll(tmp_path / "a.conll", [GOOD[0], GOOD[0] | {"tags": ["O", "BX"]}]))
    with pytest.raises(UsageError, match="has no entity in 'tags'"):
        read(roberta, write_conll(tmp_path / "a.conll", [GOOD[0] | {"tags": ["O", "O"]}]))


def test_spans_that_cannot_be_learnt_are_named_and_count_as_missed(roberta, tmp_path):
    spans = [[0, 8, "PER"], [4, 7, "PER"], [12, 14, "LOC"]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": TEXT, "spans": spans}])
    other = write_jsonl(tmp_path / "b.jsonl", [{"text": TEXT, "spans": [*spans, [8, 11, "ACT"]]}])
    recipe = TokenClassification(model=roberta, train=path, eval=other)
    with collecting_warnings("acctrain") as warnings:
        data = recipe.build_data()
    for part in ("ends with a space", "overlap.*'Lee' at 4", "inside a word.*'Ro' at 12", "training lacks.*ACT"):
        assert any(re.search(part, warning) for warning in warnings), part
    targets = torch.from_numpy(data.train[0].targets)
    assert targets.tolist() == [UNSCORED, 3, *[4] * 5, 0, 0, 0, *[UNSCORED] * 4, 0, 0, UNSCORED]
    scores = recipe.summarize({"predicted": [targets.clamp(0)], "confidence": [torch.ones(len(targets))]})
    assert (scores["precision"], scores["recall"]) == (1, 1 / 4)
    assert scores["Missed entities"] == [
        {"text": "Ada [[Lee]] saw Rome.", "label": "PER", "predicted": "Ada Lee (PER)"}
    ]


# Windows


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("ab é😀,\n東", max_size=80), st.integers(8, 24))
def test_windows_score_each_token_and_word_once(roberta, text, max_length):
    (whole,) = tokenize(_tokenizer(roberta), [Text(text)])
    windows = list(windows_of(whole, max_length))
    scored = [one.example.ids[one.scored.start + one.shift : one.scored.stop + one.shift] for one in windows]
    assert [token for own in scored for token in own] == whole.ids[1:-1].tolist()
    assert all(len(ids := one.example.ids) <= max_length and (ids[0], ids[-1]) == (0, 2) for one in windows)
    words = [(one.example.ids[first], text[start:end]) for one in windows for first, start, end in one.words]
    assert words == [(whole.ids[first + 1], text[start:end]) for first, start, end in whole.words]
    assert [word for _, word in words] == re.findall(r"[abé]+|\S", text)


_tokenizer = functools.cache(transformers.AutoTokenizer.from_pretrained)


def test_entities_survive_the_windows_and_a_text_stays_on_one_side(roberta, tmp_path):
    rows = [{key: [item for row in sentences(6, seed) for item in row[key]] for key in GOOD[0]} for seed in range(12)]
    path = write_conll(tmp_path / "a.conll", rows)
    recipe = TokenClassification(model=roberta, train=path, max_length=12, eval_fraction=0.25)
    data = recipe.build_data()
    facts = recipe.describe()
    assert len(data.eval) > 20 and (facts["truncated"], facts["duplicates"]) == (0, 0)
    assert not {*recipe.reading.examples.train.digests} & {*recipe.reading.examples.eval.digests}
    targets = [torch.from_numpy(data.eval[index].targets).clamp(0) for index in range(len(data.eval))]
    scores = recipe.summarize({"predicted": targets, "confidence": targets})
    held = [
        text_of(recipe.reading.examples.eval.records, row)
        for row in recipe.reading.examples.eval.rows
        if not recipe.reading.examples.eval.records.follows[row]
    ]
    assert scores["f1"] == 1
    assert sum(row["entities"] for row in scores["Scores by entity type"]) == sum(len(own) for _, own in held) > 20


# Training, the export and predictions


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "modernbert", "electra"])
def test_the_loss_and_gradient_are_those_of_transformers_padded_pass(tmp_path, kind):
    base, path = save_encoder(tmp_path / "base", kind), write_conll(tmp_path / "a.conll", sentences(5))
    recipe = TokenClassification(model=base, train=path, eval_fraction=0)
    data, model = recipe.build_data(), recipe.build_model()
    assert data.packed == (kind != "electra")
    examples = [data.train[index] for index in range(5)]
    mean = recipe.loss(model, data.collate(examples))["loss"]
    (mean.total / mean.count).backward()

    plain = transformers.AutoModelForTokenClassification.from_pretrained(base, num_labels=5)
    plain.load_state_dict(model.state_dict())
    width = max(len(example.ids) for example in examples)
    ids, labels = (
        torch.stack([F.pad(torch.tensor(one[part]).long(), (0, width - len(one.ids)), value=fill) for one in examples])
        for part, fill in ((0, 1), (2, UNSCORED))
    )
    loss = plain(input_ids=ids, attention_mask=ids != 1, labels=labels.where(labels >= 0, -100)).loss
    loss.backward()
    torch.testing.assert_close(mean.total / mean.count, loss)
    torch.testing.assert_close(*({name: one.grad for name, one in each.named_parameters()} for each in (model, plain)))


@pytest.fixture(scope="module", params=["roberta", "bert"])
def trained(request, tmp_path_factory):
    """Far enough to find most entities, and not so far as to make no mistakes."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [*sentences(30, 1), {"tokens": ["to", "\u200b", "QAX", "is"], "tags": ["O", "B-LOC", "B-PER", "O"]}]
    files = {"train": write_conll(folder / "a.conll", sentences(200)), "eval": write_conll(folder / "b.conll", rows)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(folder / "cache"))
        recipe = TokenClassification(model=save_model(folder / "base", request.param), max_length=48, **files)
        result = fit(recipe, folder / "run", steps=60, batch_size=8, lr=5e-3, precision="fp32").result
    return folder / "run", files["eval"], result.metrics


def test_f1_is_seqeval_s_on_the_predicted_tags(trained, tmp_path, capsys):
    run, source, metrics = trained
    rows = predicted(run, source)
    f1 = seqeval.f1_score([row["tags"] for row in rows], [row["predicted_tags"] for row in rows])
    assert 0.7 < f1 < 1 and metrics["eval/f1"] == pytest.approx(f1)
    other = write_jsonl(tmp_path / "b.jsonl", [{"w": row["tokens"], "t": row["tags"]} for row in rows])
    main(["evaluate", str(run), other, "--tokens-column", "w", "--tags-column", "t", "--json"])
    assert json.loads(capsys.readouterr().out)["eval/f1"] == pytest.approx(f1)


def test_the_pipeline_finds_the_same_entities(trained, tmp_path):
    run, source, _ = trained
    pipeline = transformers.pipeline("token-classification", str(run / "model"), aggregation_strategy="first")

    def assert_same(ours, theirs):
        expected = [(one["start"], one["end"], one["entity_group"], one["score"]) for one in theirs]
        assert [
            (one["start"], one["end"], one["label"], pytest.approx(one["score"], abs=1e-4)) for one in ours
        ] == expected

    rows = predicted(run, source)[:-1]
    texts = predicted(run, write_jsonl(tmp_path / "a.jsonl", [{"text": " ".join(row["tokens"])} for row in rows]))
    for row, text in zip(rows, texts, strict=True):
        assert_same(row["predicted_entities"], pipeline(text["text"]))
        assert_same(row["predicted_entities"], pipeline(row["tokens"], is_split_into_words=True)[0])
        assert_same(text["predicted_entities"], pipeline(text["text"]))


def test_the_manual_s_call_finds_the_entities_of_predict_in_plain_texts(trained, tmp_path):
    run, *_ = trained
    manual = (Path(__file__).parents[2] / "docs/reference/token-classification.md").read_text()
    code = re.search(r"```python\n(import transformers.*?)```", manual, re.DOTALL)[1]
    exec(code.replace("runs/entities/model", str(run / "model")), names := {})
    texts = ["met ADA, in (XYZ).", "to BEA ABE,WU\nZUX. is", "on ÉDA,  QAX.inYUX", "ADyx DEzu, toWU Aon", "is £5 DEB's"]
    rows = predicted(run, write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    assert sum(len(row["predicted_entities"]) for row in rows) > 4
    for row in rows:
        ours = [(one["start"], one["end"], one["label"], one["score"]) for one in row["predicted_entities"]]
        assert ours == [
            (one["start"], one["end"], one["entity_group"], pytest.approx(one["score"], abs=1e-4))
            for one in names["find"](row["text"])
        ]


def test_a_model_that_meets_its_targets_is_right_by_the_pipeline_s_simple_strategy(trained, tmp_path):
    run, *_ = trained
    text, spans = "BEA ABE,XYZ. to WU ZUX YUX", [(0, 7, "PER"), (8, 11, "LOC"), (16, 22, "LOC"), (23, 26, "LOC")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "spans": spans}])
    example = TokenClassification(model=str(run / "model"), train=path, eval_fraction=0).build_data().train[0]
    pipeline = transformers.pipeline("token-classification", str(run / "model"), aggregation_strategy="simple")
    logits = F.one_hot(torch.from_numpy(example.targets).clamp(0), 5)[None].float()
    pipeline.model.classifier.register_forward_hook(lambda *_: logits)
    assert [(one["start"], one["end"], one["entity_group"]) for one in pipeline(text)] == spans


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "bert"])
def test_a_plain_text_gets_the_tokens_that_its_words_were_trained_with(tmp_path, kind):
    row = {
        "tokens": ["(", "ADA", ")", ",", "to", "WU", "ZUX", "."],
        "tags": ["O", "B-PER", "O", "O", "O", "B-LOC", "I-LOC", "O"],
    }
    recipe = TokenClassification(
        model=save_model(tmp_path / "base", kind), train=write_conll(tmp_path / "a.conll", [row])
    )
    fit(recipe, tmp_path / "run", steps=1)
    example = recipe.build_data().train[0]
    pipeline = transformers.pipeline("token-classification", str(tmp_path / "run/model"), aggregation_strategy="simple")
    text = "(ADA), to  WU\nZUX."
    assert pipeline.tokenizer(text)["input_ids"] == example.ids.tolist()
    logits = F.one_hot(torch.from_numpy(example.targets).clamp(0), 5)[None].float()
    pipeline.model.classifier.register_forward_hook(lambda *_: logits)
    assert [text[one["start"] : one["end"]] for one in pipeline(text)] == ["ADA", "WU\nZUX"]


def test_predictions_are_spans_in_the_user_s_text_however_long(trained, tmp_path):
    run, *_ = trained
    text = "  " + "met in  ADA\nis to XYZ " * 40
    rows = predicted(run, write_jsonl(tmp_path / "a.jsonl", [{"text": text}, {"text": " "}, {"text": None}]))
    spans = rows[0]["predicted_entities"]
    assert all(text[span["start"] : span["end"]] == span["text"] == span["text"].strip() for span in spans)
    assert len(spans) > 60 and spans[-1]["end"] > len(text) - 25
    assert [row["predicted_entities"] for row in rows[1:]] == [[], []]
    both = [{"text": "met  in\tADA", "tokens": ["met", "in", "ADA"]}]
    (row,) = predicted(run, write_jsonl(tmp_path / "b.jsonl", both))
    assert [(span["start"], span["text"]) for span in row["predicted_entities"]] == [(8, "ADA")]


@pytest.mark.parametrize("tokens", [3, [{"text": "met", "id": 0}]])
def test_a_text_is_read_when_its_tokens_are_a_count_or_objects(trained, tmp_path, tokens):
    rows = predicted(trained[0], write_jsonl(tmp_path / "a.jsonl", [{"text": "met in ADA", "tokens": tokens}] * 2))
    assert [span["text"] for row in rows for span in row["predicted_entities"]] == ["ADA"] * 2


def test_tags_without_an_o_are_one_for_each_word(roberta, tmp_path):
    rows = [row | {"tags": ["NAME" if one.isupper() else "WORD" for one in row["tokens"]]} for row in sentences(40)]
    path = write_conll(tmp_path / "a.txt", rows)
    recipe = TokenClassification(model=roberta, train=path, eval=path)
    metrics = fit(recipe, tmp_path / "run", steps=20, batch_size=8, lr=5e-3, precision="fp32").result.metrics
    pairs = [zip(row["tags"], row["predicted_tags"], strict=True) for row in predicted(tmp_path / "run", path)]
    assert 0.9 < metrics["eval/f1"] == pytest.approx(np.mean([a == b for own in pairs for a, b in own]))


SETTINGS = {"steps": 6, "batch_size": 6, "micro_batch_size": 2, "lr": 1e-3, "eval_every": 3, "precision": "fp32"}


def windowed(folder, dropout=0.0):
    model, train = save_encoder(folder / "base", dropout=dropout), write_conll(folder / "a.conll", sentences(24))
    return TokenClassification(model=model, train=train, max_length=24, eval_fraction=0.2)


def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path):
    recipe = windowed(tmp_path, dropout=0.2)
    fit(replace(recipe), tmp_path / "whole", **SETTINGS)
    assert fit(replace(recipe), tmp_path / "broken", StopAt(4), **SETTINGS).result.step == 4
    fit(replace(recipe), tmp_path / "broken", **SETTINGS)
    assert_identical(exported(tmp_path / "broken"), exported(tmp_path / "whole"))


def _train(recipe, folder):
    return fit(recipe, folder, **SETTINGS).result.metrics


def _scores(metrics):
    return {name: value for name, value in metrics.items() if name.startswith("eval/")}


@pytest.mark.long
@pytest.mark.parametrize("how", ["torchrun", "fsdp"])
def test_two_processes_give_the_result_of_one(tmp_path, how):
    recipe = windowed(tmp_path)
    two = on_ranks(2, _train, recipe, tmp_path / "two", how=how)[0]
    assert _scores(two) == pytest.approx(_scores(_train(recipe, tmp_path / "one")), rel=1e-4)
    assert_same_model(exported(tmp_path / "two"), exported(tmp_path / "one"))


def _on_the_stand_in(recipe, folder):
    from built_in import Waits  # only a launched process has every test folder on its path

    stand_in.install()
    trainer = fit(recipe, folder, counter := Waits(stand_in.waits), **SETTINGS)
    device = next(trainer.model.parameters()).device.type
    return device, trainer.result.metrics, counter.by_step, predicted(folder, recipe.train)


def test_a_device_gives_the_cpu_s_results_and_an_update_waits_for_it_once(tmp_path):
    recipe = windowed(tmp_path)
    ((device, metrics, waits, rows),) = on_ranks(1, _on_the_stand_in, recipe, tmp_path / "device", how="python")
    assert device == stand_in.NAME
    assert {step: len(own) for step, own in waits.items()} == {3: 1, 5: 1, 6: 1}, waits
    assert _scores(metrics) == pytest.approx(_scores(_train(recipe, tmp_path / "cpu")), rel=1e-4)
    on_cpu = predicted(tmp_path / "cpu", recipe.train)
    assert [row["predicted_tags"] for row in rows] == [row["predicted_tags"] for row in on_cpu]


def test_a_long_text_has_the_same_tokens_in_pieces(roberta, monkeypatch):
    texts = [Text("Ada met Bob,  in Paris. " * 20), Text("Ada")]
    wholes = list(tokenize(_tokenizer(roberta), texts))
    monkeypatch.setattr(windows, "_PIECE", 30)
    for whole, joined in zip(wholes, tokenize(_tokenizer(roberta), texts), strict=True):
        np.testing.assert_equal(tuple(joined), tuple(whole))
