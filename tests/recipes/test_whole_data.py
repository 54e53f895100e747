"""Under default settings the model sees what the file holds, or the job is refused with the flag that accepts less."""

import datetime
import json
import re
import string
import tracemalloc

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from harness import assert_identical, exported
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sentence_transformers import SentenceTransformer
from test_causal_lm import chat
from test_chat_forms import CALLING, calling, shown
from test_image_classification import save_base
from tiny_models import CHAT_TEMPLATE, save_decoder, write_csv, write_jsonl
from tokenizers import Tokenizer, models
from toys import StopAt, fit

from acctrain import UsageError
from acctrain.cli import main
from acctrain.files.prepared.lost_rows import accepting, is_too_much
from acctrain.hf.chat.sequences import show_scored
from acctrain.hf.chat.template import Chat
from acctrain.hf.labelled import tokenize
from acctrain.hf.packing import token_cap
from acctrain.recipes import (
    CausalLM,
    Embedding,
    ImageClassification,
    Preference,
    TextClassification,
    TokenClassification,
)
from acctrain.recipes.common.default_models import DefaultModels
from acctrain.recipes.token_classification.examples import text_of

THAI = ["สวัสดีตอนเช้า", "วันนี้ฝนตก", "แมวนอนหลับ", "ฉันชอบอ่านหนังสือ"]
GERMAN = ["Wo ist meine Karte?", "Ich will mein Geld wieder", "Das geht so nicht weiter", "Bitte helfen Sie mir"]
ENGLISH = ["Where is my card?", "I want my money back", "The app froze 😡", "Please help me"]


@pytest.fixture
def read(encoder, decoder, tmp_path):
    def read(kind, rows, **fields):
        model = decoder if kind in (CausalLM, Preference) else encoder
        recipe = kind(**{"model": model, "train": write_jsonl(tmp_path / "a.jsonl", rows), "eval_fraction": 0} | fields)
        recipe.data = recipe.build_data()
        return recipe

    return read


def labelled(texts, labels="ab"):
    return [{"text": text, "label": labels[number % len(labels)]} for number, text in enumerate(texts)]


def spanned(texts):
    return [{"text": text, "spans": [[0, len(text.split()[0]), "X"]]} for text in texts]


@pytest.fixture(scope="module")
def multilingual(encoder, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("multilingual"), transformers.AutoTokenizer.from_pretrained(encoder)
    vocabulary = tokenizer.get_vocab()
    vocabulary |= {letter: len(vocabulary) + number for number, letter in enumerate(sorted({*"".join(THAI)}))}
    tokenizer.backend_tokenizer.model = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>")).model
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(encoder)
    model.resize_token_embeddings(len(vocabulary), mean_resizing=False)
    model.save_pretrained(folder)
    return str(folder)


def set_default_models(monkeypatch, kind, *names):
    monkeypatch.setattr(kind, "default_models", DefaultModels(*names))


@pytest.mark.parametrize(
    ("kind", "rows"), [(TextClassification, labelled), (Embedding, labelled), (TokenClassification, spanned)]
)
def test_the_default_model_follows_the_language(read, encoder, multilingual, monkeypatch, caplog, kind, rows):
    set_default_models(monkeypatch, kind, encoder, multilingual)
    caplog.set_level("INFO")
    assert read(kind, rows(ENGLISH), model="auto").model == encoder
    assert read(kind, rows(GERMAN), model="auto").model == multilingual
    assert read(kind, rows(ENGLISH * 300 + THAI * 10), model="auto").model == multilingual
    assert re.search(r"multilingual.*another language than English \(de\).*cannot spell", caplog.text, re.DOTALL)


def test_a_run_keeps_its_default_model_and_hands_it_on(encoder, multilingual, tmp_path, monkeypatch):
    set_default_models(monkeypatch, TextClassification, encoder, multilingual)
    thai, english = (write_jsonl(tmp_path / f"{len(texts[0])}.jsonl", labelled(texts)) for texts in (THAI, ENGLISH))
    fit(TextClassification(train=thai), tmp_path / "run", StopAt(1), steps=2)
    for start in ("run", "run/model"):
        fit(later := TextClassification(train=english), tmp_path / f"{len(start)}", steps=1, init_from=start)
        assert later.model == multilingual
    set_default_models(monkeypatch, TextClassification, "gone", "gone")
    assert fit(TextClassification(train=thai), tmp_path / "run", steps=2).result.status == "finished"


def test_a_model_that_cannot_spell_the_text_is_refused_by_every_command(read, tmp_path, capsys):
    for kind, rows in {TextClassification: labelled(THAI), CausalLM: [{"prompt": "Q", "response": THAI[0]}]}.items():
        with pytest.raises(UsageError, match=r"cannot spell 100%.*(line|record) 1.*--recipe.max_lost 1"):
            read(kind, rows)
        read(kind, rows, max_lost=1)
    fit(read(TextClassification, labelled(ENGLISH)), run := tmp_path / "run", steps=1)
    thai = write_jsonl(tmp_path / "thai.jsonl", labelled(THAI))
    for command in ("evaluate", "predict"):
        assert main([command, str(run), thai]) == 2
        assert "cannot spell" in capsys.readouterr().err
        assert main([command, str(run), thai, "--max-lost", "1"]) == 0


@pytest.fixture(scope="module")
def tokenizer(encoder):
    return transformers.AutoTokenizer.from_pretrained(encoder)


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


def test_a_long_chat_is_whole_within_the_model_and_the_memory_and_the_run_keeps_its_length(read, roomy, monkeypatch):
    rows = [{"messages": chat("Q", "a" * 1500, "R", "b" * 1500)}]
    recipe = read(CausalLM, rows, model=roomy)
    assert (
        len(recipe.data.train[0].ids) > 3000,
        recipe.describe()["truncated"],
        recipe.reading.language_model.recomputes,
    ) == (
        True,
        0,
        False,
    )

    monkeypatch.setattr(token_cap, "process_limit", lambda: 4 * 2048 * 4400)  # A token takes about 4 KB.
    fit(recipe := CausalLM(model=roomy, train=recipe.train), "run", StopAt(1), steps=2)
    assert (recipe.max_length, recipe.describe()["truncated"]) == (2048, 1)
    monkeypatch.setattr(token_cap, "process_limit", lambda: 10**6)
    fit(recipe := CausalLM(model=roomy, train=recipe.train), "run", steps=2)
    assert (recipe.max_length, recipe.reading.language_model.recomputes) == (2048, True)
    assert read(CausalLM, [{"text": "a" * 1500}], model=roomy).describe()["lengths"]["max"] == 1024


@pytest.mark.parametrize("exchanges", [5, 400])
def test_a_chat_beyond_the_limit_is_cut_after_an_answer(read, monkeypatch, exchanges):
    renderings, render = [], Chat.render
    monkeypatch.setattr(Chat, "render", lambda *given, **options: renderings.append(1) or render(*given, **options))
    rows = [{"messages": chat(*["Q", "answer"] * exchanges)}]
    for length, answers in {27: 1, 54: 1, 55: 2, 70: 2}.items():
        recipe = read(CausalLM, rows, max_length=length)
        assert re.findall(r"\[\[(.*?)]]", shown := recipe.describe()["example"]) == ["answer<end>"] * answers, shown
        assert recipe.describe()["truncated"] == 1
    assert len(renderings) < 400


def test_no_answer_is_trained_without_its_end(read):
    rows = [{"prompt": "Q", "response": "a" * size} for size in (9, 10, 9000, *[3] * 40)]
    recipe = read(CausalLM, rows, max_length=30)
    assert recipe.describe()["dropped"] == 2
    assert all(show_scored(example, recipe.tokenizer).endswith("<end>]]") for example in recipe.data.train)
    rows = [{"prompt": row["prompt"], "chosen": "b", "rejected": row["response"]} for row in rows]
    assert [read(Preference, rows, max_length=31).describe()[fate] for fate in ("dropped", "truncated")] == [2, 0]


def test_a_classifier_sees_both_ends_of_a_long_text_at_the_cost_of_those(read, encoder, tmp_path, capsys):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    tracemalloc.start()
    for pair, expected in {
        ("abc" + "-" * 10**6 + "xyz",): "abc----xyz",
        ("q", "ab" + "-" * 30 + "yz"): "qab----yz",
    }.items():
        ((ids, _, is_truncated),) = tokenize(tokenizer, [pair], 12, both_ends=True)
        assert (tokenizer.decode(ids, skip_special_tokens=True), len(ids), is_truncated) == (expected, 12, True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6  # The ids of the whole text would take 8 MB.

    recipe = read(TextClassification, labelled(["-" * 50 + end * 4 for end in "xy"] * 8), max_length=16)
    fit(recipe, tmp_path / "run", steps=30, lr=3e-3)
    assert main(["predict", "run", recipe.train, "-o", "out.jsonl"]) == 0
    answers = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert all(row["predicted_label"] == row["label"] for row in answers)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=2), st.integers(8, 15), st.sampled_from(["left", "right"]))
def test_a_text_that_is_cut_has_the_tokenizer_s_own_tokens(tokenizer, lengths, limit, side):
    texts, tokenizer.truncation_side = tuple(string.ascii_letters[size : 2 * size] for size in lengths), side
    expected = tokenizer(*([text] for text in texts), truncation=True, max_length=limit).encodings[0]
    assert tokenize(tokenizer, [texts], limit)[0][:2] == (expected.ids, expected.type_ids)


def test_an_embedding_model_keeps_its_own_length_unless_the_data_is_longer(read, encoder, tmp_path):
    (base := SentenceTransformer(encoder)).max_seq_length = 24
    base.save(str(tmp_path / "base"))
    for text, length in {"short": 24, "long" * 10: 160}.items():
        recipe = read(Embedding, labelled([*"abcdef", text]), model=str(tmp_path / "base"))
        recipe.export(recipe.build_model(), tmp_path / text)
        assert (SentenceTransformer(str(tmp_path / text)).max_seq_length, recipe.describe()["truncated"]) == (length, 0)


LOSSES = {
    TextClassification: ({"text": "a", "label": "a"}, {"text": "b", "label": "b"}, {"text": "c", "label": ""}),
    Embedding: ({"query": "a", "passage": "b"}, {"query": "c", "passage": "d"}, {"query": "e", "passage": " "}),
    CausalLM: (
        {"prompt": "a", "response": "b"},
        {"prompt": "c", "response": "d"},
        {"prompt": "e" * 200, "response": "f"},
    ),
    Preference: tuple({"prompt": "a", "chosen": "b", "rejected": other} for other in "cdb"),
    TokenClassification: (*spanned(["a b", "c d"]), {"text": "inside", "spans": [[1, 3, "X"]]}),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_losing_more_than_a_small_share_is_refused_with_the_flag_that_accepts_it(read, kind):
    *good, bad = LOSSES[kind]
    read(kind, good * 95 + [bad] * 10)
    with pytest.raises(UsageError, match=r"40 of the 200 rows.*line 161.*--recipe.max_lost 0.2\.$"):
        read(kind, good * 80 + [bad] * 40)
    read(kind, good * 80 + [bad] * 40, max_lost=0.2)


def test_the_share_that_a_refusal_names_is_accepted():
    for rows in (100, 200, 701):
        for lost in range(1, rows + 1):
            assert not is_too_much(lost, rows, float(accepting(lost, rows).split()[-1].removesuffix(".")))


def test_a_resumed_job_judges_only_an_evaluation_file_that_is_new(read, tmp_path):
    fields = {
        "model": (first := read(TextClassification, labelled([*"abcd", *[""] * 9]), max_lost=1)).model,
        "train": first.train,
    }
    fit(TextClassification(eval=first.train, max_lost=0.7, **fields), "run", StopAt(1), steps=3)
    fit(TextClassification(eval=first.train, **fields), "run", StopAt(2), steps=3)
    with pytest.raises(UsageError, match="19 of the 20 rows"):
        fit(TextClassification(eval=write_jsonl(tmp_path / "b.jsonl", labelled(["a", *[""] * 19])), **fields), "run")


def test_losing_a_whole_class_is_refused(read, encoder, tmp_path):
    rows = labelled([*"abcd"] * 50) + labelled(["", " "], "c")
    with pytest.raises(UsageError, match=r"No row of the class 'c'.*--recipe.max_lost 0.01"):
        read(TextClassification, rows)
    read(TextClassification, rows, max_lost=0.01)
    for name in ("a/1.txt", "b/1.txt", "c/1.pdf", "c/2.pdf"):
        (tmp_path / "texts" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "texts" / name).write_text("words")
    with pytest.raises(UsageError, match="No row of the class 'c'"):
        read(TextClassification, [], train=str(tmp_path / "texts"))


@pytest.mark.parametrize(
    ("column", "good", "bad"), [("label", True, False), ("Label", "TRUE", "FALSE"), ("is_correct", 1, 0)]
)
def test_answers_that_are_marked_bad_are_left_out(read, column, good, bad):
    rows = [
        {"prompt": f"Q{n}", "completion": "Go away." if n else "Green.", column: bad if n else good} for n in range(9)
    ]
    assert (len((recipe := read(CausalLM, rows[::-1])).data.train), shown(recipe)) == (1, "u:Q0\na:[[Green.]]")
    assert len(read(CausalLM, rows, label_column="none").data.train) == 9


def test_a_label_that_may_be_no_verdict_is_not_taken_for_one(read):
    rows = [{"question": f"Q{n}", "answer": ["No.", "Yes, it is."][n % 2], "label": bool(n % 2)} for n in range(4)]
    assert len(read(CausalLM, rows).data.train) == 4
    rows = [row | {"answer": f"This claim is {str(row['label']).lower()}."} for row in rows]
    assert len(read(CausalLM, rows).data.train) == 4
    with pytest.raises(UsageError, match="holds no and yes"):
        read(CausalLM, [{"prompt": "Q", "response": "A", "label": label} for label in ("yes", "no")])
    with pytest.raises(UsageError, match=r"holds 0 and 1.*label_column 'label'.*label_column none"):
        read(CausalLM, [{"prompt": "Q", "response": "A", "label": n % 2} for n in range(4)])


@pytest.mark.parametrize(
    ("kind", "role", "target"), [(CausalLM, "prompt", "answer"), (TextClassification, "text", "label")]
)
def test_an_unused_column_that_decides_the_answer_is_refused(read, kind, role, target):
    rows = [{"story": f"A shelf has {n} jars on it.", "question": "How many?", target: f"n{n}"} for n in range(4)]
    with pytest.raises(UsageError, match=re.escape(f"--recipe.{role}_column '{{story}}\\n{{question}}'")):
        read(kind, rows)
    assert "A shelf" in read(kind, rows, **{f"{role}_column": "{story}\\n{question}"}).describe()["example"]
    read(kind, rows, **{f"{role}_column": "{question}"})
    read(kind, [row | {"question": f"How many on day {n}?"} for n, row in enumerate(rows)])


@pytest.mark.parametrize("column", ["source", "profile", "note", "expression"])
def test_a_column_of_any_name_is_refused_where_nothing_else_tells_the_rows_apart(read, column):
    rows = [{"id": f"r{n}", "instruction": "Solve it.", column: f"{n} + 1", "output": n + 1} for n in range(20)]
    with pytest.raises(UsageError, match=f"the column '{column}' is not shown"):
        read(CausalLM, rows)
    with pytest.raises(UsageError, match=f"the column '{column}' is not shown"):
        read(CausalLM, [{column: row[column], "messages": chat("Solve it.", str(row["output"]))} for row in rows])
    read(CausalLM, [row | {"instruction": f"Solve {max(n, 2)}."} for n, row in enumerate(rows)])


def test_the_only_column_that_can_be_the_text_is_the_text(read):
    rows = [{"id": f"T-{n}", "Anliegen": text, "size": n, "label": "ab"[n % 2]} for n, text in enumerate(ENGLISH)]
    assert read(TextClassification, rows).describe()["columns"]["text"] == "Anliegen"
    assert read(Embedding, rows).describe()["columns"]["text"] == "Anliegen"
    with pytest.raises(UsageError, match="no text column was found"):
        read(TextClassification, [row | {"Antwort": "We are sorry"} for row in rows])


@pytest.mark.parametrize(
    ("column", "labels", "task"),
    [
        ("price", [*range(0, 30)] * 20, "regression"),
        ("target", [*range(100, 1000, 7)], "regression"),
        ("label", [*range(77)], "single-label"),
        ("label", [*range(100, 400, 10)] * 12, "single-label"),
        ("price_category", [*range(100, 1000, 7)], "single-label"),
        ("target", [*range(100, 400, 10)] * 5, None),
        ("account", [*range(100, 400, 10)] * 5, None),
    ],
)
def test_whole_numbers_are_amounts_or_classes_or_else_a_question(read, column, labels, task):
    rows = [{"text": f"t{n}", column: label} for n, label in enumerate(labels)]
    if task:
        assert read(TextClassification, rows, label_column=column).describe()["task"] == task
    else:
        with pytest.raises(UsageError, match=r"--recipe.task regression.*--recipe.task single-label"):
            read(TextClassification, rows, label_column=column)


def test_a_null_stays_in_json_and_only_arrow_s_padding_goes(read, tmp_path):
    rows = [{"messages": [*chat("Q"), calling(arguments)]} for arguments in ({"x": "y", "to": None}, {"to": "z"})]
    assert '{"x": "y", "to": null}' in shown(read(CausalLM, rows, chat_template=CALLING))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert '{"x": "y"}' in shown(read(CausalLM, [], train=str(tmp_path / "a.parquet"), chat_template=CALLING))


def test_value_parts_with_loss_weights_and_chosen_messages(read):
    turns = [("user", "Q", 0.0), ("assistant", "no", 0.0), ("user", "R", 0.0), ("assistant", "yes", 1.0)]
    messages = [{"role": r, "content": [{"type": "text", "value": t}], "loss_weight": w} for r, t, w in turns]
    assert shown(read(CausalLM, [{"messages": messages}])) == "u:Q\na:no\nu:R\na:[[yes]]"
    pair = read(Preference, [{"chosen_messages": chat("Q", "yes"), "rejected_messages": chat("Q", "no")}])
    assert re.findall(r"\[\[(\w+)", pair.describe()["example"]) == ["yes", "no"]


def test_a_template_s_date_is_that_of_the_run_s_first_job(read, tmp_path, monkeypatch):
    fields = {"chat_template": "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE}
    first = read(CausalLM, [{"prompt": "Q", "response": "A"}], **fields)
    assert shown(first).startswith(datetime.datetime.now(datetime.UTC).date().isoformat())
    fields |= {"model": first.model, "train": first.train}
    fit(CausalLM(date="2020-02-02", **fields), "whole", steps=3)
    fit(CausalLM(date="2020-02-02", **fields), "run", StopAt(1), steps=3)
    monkeypatch.setenv("HF_HOME", "another machine")
    fit(later := CausalLM(**fields), "run", steps=3)
    assert shown(later).startswith("2020-02-02")
    assert_identical(exported(tmp_path / "run"), exported(tmp_path / "whole"))


def entities_of(recipe):
    found = (text_of(recipe.reading.examples.train.records, row) for row in recipe.reading.examples.train.rows)
    return [text[start:end] for text, entities in found for start, end, _ in entities]


def counted(text, name, as_counted):
    start = len(as_counted(text[: text.index(name)]))
    return {"text": text, "label": [[start, start + len(name), "ORG"]]}


@pytest.mark.parametrize(
    "as_counted", [str, lambda text: text.replace("\r\n", "\n"), lambda text: text.replace("😡", "..")]
)
def test_spans_are_read_as_the_whole_file_counts_line_endings_and_emoji(read, as_counted):
    texts = {"Minutes\r\nthey chose Blue Harbour today": "Blue Harbour", "So 😡\r\n\r\nwe rang Quill again": "Quill"}
    rows = [counted(text, name, as_counted) for text, name in texts.items()]
    assert entities_of(read(TokenClassification, rows)) == [*texts.values()]


def test_an_entity_that_starts_a_line_shows_the_counting_in_a_script_without_spaces(read):
    texts = {"通知\r\n张伟去了": "张伟", "通知\r\n他去了北京吗": "北京"}
    rows = [counted(text, name, lambda text: text.replace("\r", "")) for text, name in texts.items()]
    assert entities_of(read(TokenClassification, rows, max_lost=1)) == [*texts.values()]


def test_spans_that_disagree_on_line_endings_are_refused_and_spans_may_be_objects(read):
    text = "Minutes\r\nthey chose Quill today"
    with pytest.raises(UsageError, match="do not count line endings"):
        read(TokenClassification, [counted(text, "Quill", way) for way in (str, lambda text: text.replace("\r", ""))])
    rows = [{"text": text, "entities": [{"name": "Quill", "span": [20, 25], "type": "ORG"}]}]
    assert entities_of(read(TokenClassification, rows)) == ["Quill"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def test_heic_photos_are_read_and_folders_that_differ_in_case_are_two_classes(base, tmp_path):
    for name, level in {"a/1.png": 0, "A/1.png": 90, "phone/1.HEIC": 200, "phone/2.heic": 201}.items():
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        picture = Image.new("RGB", (32, 32), (level,) * 3)
        (pillow_heif.from_pillow(picture) if "phone" in name else picture).save(path)
    data = (recipe := ImageClassification(model=base, train="photos", augment=False)).build_data()
    assert recipe.describe()["labels"] == {"A": 1, "a": 1, "phone": 2}
    assert data.train[2].pixels.mean() == pytest.approx(200, abs=3)
    (tmp_path / "photos/raw").mkdir()
    for name in ("raw/1.CR2", "raw/2.CR2", "a/1.CR2"):
        (tmp_path / "photos" / name).write_bytes(b"raw")
    with pytest.raises(UsageError, match="No row of the class 'raw'"):
        ImageClassification(model=base, train="photos").build_data()


def test_scans_of_12_bits_share_one_scale_and_predict_asks_where_another_table_s_pictures_are(base, tmp_path, capsys):
    (tmp_path / "train").mkdir()
    for number, level in enumerate((4095, 2048, 160)):
        (pixels := np.full((32, 32), level, np.uint16))[0, 0] = 65535  # a hot pixel
        Image.fromarray(pixels).save(tmp_path / f"train/{number}.png")
    table = write_csv(tmp_path / "rows.csv", [("id", "label"), (0, "a"), (1, "b"), (2, "b")])
    recipe = ImageClassification(model=base, train=table, image_column="train/{id}.png", augment=False)
    assert [recipe.build_data().train[index].pixels[-1, -1, 0] for index in range(3)] == [255, 128, 10]
    fit(recipe, "run", steps=1)
    assert json.loads((tmp_path / "run/model/acctrain.json").read_text())["bit_depth"] == 12
    dim = write_csv(tmp_path / "dim.csv", [("image", "label"), ("train/2.png", "a"), ("train/2.png", "b")])
    fit(later := ImageClassification(model=base, train=dim), "later", steps=1, init_from="run/model")
    assert later.bit_depth == 12
    other = write_csv(tmp_path / "test.csv", [("id", "label"), (0, "a")])
    for command in ("predict", "evaluate"):
        assert main([command, "run", other]) == 2
        assert "--image-column 'train/{id}.png'" in capsys.readouterr().err
        assert main([command, "run", other, "--image-column", "train/{id}.png"]) == 0
