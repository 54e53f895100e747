"""Sources of several parts: splits, sheets, a corpus with its queries, brat. Totals, and JSON of any size."""

import datetime
import gzip
import io
import json
import re
import tracemalloc

import openpyxl
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acctrain import UsageError
from acctrain.errors import collecting_warnings
from acctrain.files import json_values, table
from acctrain.files.literals import parse_literal
from acctrain.files.opening import open_table
from acctrain.files.table import pieces_of
from acctrain.files.writing import write_table

KNOWN = ["text", "label", "query", "passage", "question", "context"]
SPLITS = {
    "train": [["lost it", "card"], ["it froze", "app"]],
    "valid": [["no card", "card"]],
    "test": [["slow", "app"]],
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def rows(source, **options):
    return [row.values for row in open_table(source, known=KNOWN, **options).rows()]


def as_csv(records):
    return "text,label\n" + "".join(f"{text},{label}\n" for text, label in records)


def workbook(path, sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for row in cells:
            sheet.append(row)
    book.save(path)
    return path


def files(folder, splits):
    return [write(folder / f"tickets_{split}.csv", as_csv(own)) for split, own in splits.items()][-1].parent


def folders(folder, splits):
    return [write(folder / split.title() / "0.csv", as_csv(own)) for split, own in splits.items()][-1].parents[1]


def documents(folder, splits):
    for split, own in splits.items():
        for text, label in [*own, ["filler", "zoo"]]:
            write(folder / split / label / "1.txt", text)
    return folder


def lists(folder, splits):
    return write(folder / "all.json", splits)


def objects(folder, splits):
    named = {split: [{"text": text, "label": label} for text, label in own] for split, own in splits.items()}
    return write(folder / "all.json", {"version": 2, **named})


def sheets(folder, splits):
    return workbook(folder / "all.xlsx", {split: [["text", "label"], *own] for split, own in splits.items()})


@pytest.mark.parametrize("store", [files, folders, documents, lists, objects, sheets])
@pytest.mark.parametrize("has_validation", [True, False])
def test_each_split_is_read_by_itself(tmp_path, store, has_validation):
    source = store(tmp_path, {name: own for name, own in SPLITS.items() if has_validation or name != "valid"})
    for split, name in {"train": "train", "eval": "valid" if has_validation else "test", "test": "test"}.items():
        found = rows(source, split=split, labelled=True, documents=None)
        assert sorted(row[-2:] for row in found if row[-1] != "zoo") == sorted(SPLITS[name])
    assert open_table(source, known=KNOWN, labelled=True, documents=None).has_validation == has_validation


def test_only_names_that_tell_parts_apart_are_splits(tmp_path):
    def read(*names):
        folder = tmp_path / names[0]
        for name in names:
            write(folder / f"{name}.csv", as_csv([(name, "x")]))
        write(folder / "sample_submission.csv", "id,label\n1,x\n")
        return [text for text, _ in rows(folder)]

    assert read("tweet_eval_train", "tweet_eval_dev", "tweet_eval_test") == ["tweet_eval_train"]
    assert read("train_test_split/train", "train_test_split/test") == ["train_test_split/train"]
    with pytest.raises(UsageError, match=r"train_val.csv may hold training data or held-out data"):
        read("val", "train", "train_val")
    with pytest.raises(UsageError, match=r"data that belongs to no split \(extra.csv\)"):
        read("train", "test", "extra")
    departments = {name: [["text", "label"], [name, "x"]] for name in ("Sales", "Training", "Dev", "Legal")}
    assert [text for text, _ in rows(workbook(tmp_path / "a.xlsx", departments))] == [*departments]
    assert open_table(write(tmp_path / "a.json", {"labels": ["app", "card"], **SPLITS}), known=KNOWN).has_validation


def test_lists_of_values_are_named_by_their_header_or_their_lengths(tmp_path):
    for content in ([["label", "text"], ["card", "a"]], [["card", "I lost it"]]):
        assert open_table(write(tmp_path / "a.json", content), known=KNOWN, labelled=True).columns == ["label", "text"]
    assert open_table(tmp_path / "a.json", known=KNOWN).columns == ["column1", "column2"]


def test_like_sheets_are_all_read_and_others_are_named(tmp_path):
    cells = {
        "About": [["Made by", "the help desk"]],
        "Jan": [["text", "label"], ["a", "x"]],
        "Feb": [["Tickets of February"], [], ["Label", "Text", "Question"], ["y", "b", "late"]],
    }
    with collecting_warnings("acctrain") as warnings:
        assert rows(workbook(tmp_path / "a.xlsx", cells)) == [["a", "x", ""], ["b", "y", "late"]]
    assert "'Jan', 'Feb' and leaving out 'About'" in warnings[0]
    assert rows(tmp_path / "a.xlsx", all_parts=False) == [["y", "b", "late"]]


def test_a_workbook_s_numbers_and_dates_are_written_as_what_they_were(tmp_path):
    day = datetime.datetime(2026, 3, 1)
    source = workbook(
        tmp_path / "a.xlsx", {"S": [["text", "n", "day", "id"], ["a", 1.5, day, "12"], ["b", 2, None, "x"]]}
    )
    for name in ("out.xlsx", "out.jsonl", "out.parquet"):
        write_table(tmp_path / name, ["text", "n", "day", "id"], rows(source))
    assert [*openpyxl.load_workbook(tmp_path / "out.xlsx").active.values][1] == ("a", 1.5, day, "12")
    assert [*json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0]).values()] == [
        "a",
        1.5,
        "2026-03-01",
        "12",
    ]
    assert pq.read_table(tmp_path / "out.parquet").to_pydict()["day"] == [day, None]


@pytest.mark.parametrize(
    "last",
    ["Total;10.5", "TOTAL:;10,50", "Grand total;€ 10.50", "Summe;10.5", "Average;3.51", "Total;1,250.00", "合计;10.5"],
)
def test_a_total_is_left_out_with_its_line(tmp_path, last):
    source = write(tmp_path / "a.csv", f"text;label\na;2.5\nb;3.5\nc;4.5\n{last}\n")
    with collecting_warnings("acctrain") as warnings:
        assert [text for text, _ in rows(source)] == ["a", "b", "c"]
    assert "line 5: left out, as a total" in warnings[0]
    assert len(rows(source, keep_totals=True)) == len([*open_table(source, known=KNOWN).rows(blank=True)]) == 4


def test_subtotals_and_counts_are_totals_and_a_text_that_only_sounds_like_one_is_not(tmp_path):
    amounts = "a,1\nb,2\nSubtotal,3\nc,2\nd,2\nSubtotal,4\ntotal mess,1\nmean,2\nsum,x\nTotal,10\n"
    assert [text for text, _ in rows(write(tmp_path / "a.csv", f"text,label\n{amounts}"))][4:] == [
        "total mess",
        "mean",
        "sum",
    ]
    assert len(rows(write(tmp_path / "a.csv", "text,label\na,x\nb,y\nTotal,2\n"))) == 2
    ones = "text,label\ngood,1\nbad,0\ntotal junk,1\nnice,1\nawful,0\nmean people,0\nso average,1\ntotal,0\n"
    assert len(rows(write(tmp_path / "a.csv", ones))) == 8
    wide = "id,date,text,label\n1,May,a,20\n2,May,b,30\n3,May,Total knee replacement,900\n,EUR,Total,950\n"
    assert [row[0] for row in rows(write(tmp_path / "a.csv", wide))] == ["1", "2", "3"]


QUERIES, CORPUS = {"1": "When?", "2": "Where?"}, {"a": "At nine.", "b": "Here.", "c": "Unasked."}
PAIRS = [["When?", "At nine."], ["Where?", "Here."]]


def test_queries_with_a_corpus_are_pairs(tmp_path):
    llama = {"queries": QUERIES, "corpus": CORPUS, "relevant_docs": {"1": ["a"], "2": ["b"]}, "mode": "text"}
    assert rows(write(tmp_path / "a.json", llama)) == PAIRS
    for name, texts in (("queries", QUERIES), ("corpus", CORPUS)):
        lines = (json.dumps({"_id": key, "title": "", "text": text}) + "\n" for key, text in texts.items())
        write(tmp_path / f"beir/{name}.jsonl", "".join(lines))
    write(tmp_path / "beir/qrels/test.tsv", "query-id\tcorpus-id\tscore\n1\ta\t2\n1\tc\t0\n")
    with pytest.raises(UsageError, match=r"no split 'train'. Name one of the files"):
        rows(tmp_path / "beir")
    assert rows(tmp_path / "beir/qrels/test.tsv") == [["When?", "At nine.", 1], ["When?", "Unasked.", 0]]
    write(tmp_path / "beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n1\ta\t1\n2\tb\t1\n")
    assert rows(tmp_path / "beir") == PAIRS
    write(tmp_path / "beir/qrels/train.tsv", "query-id\tcorpus-id\tscore\n1\ta\tNaN\n")
    with pytest.raises(UsageError, match="'1' and 'a' have the score 'NaN'"):
        rows(tmp_path / "beir")


def test_squad_s_questions_are_rows(tmp_path):
    questions = [{"id": "1", "question": "When?", "answers": [{"text": "nine", "answer_start": 3}]}]
    questions += [{"id": "2", "question": "Why?", "answers": [], "is_impossible": True}]
    document = {"data": [{"title": "Hours", "paragraphs": [{"context": "At nine.", "qas": questions}]}]}
    first, second = rows(write(tmp_path / "a.json", document))
    assert (first[2:], second[-1]) == (["When?", "At nine.", {"text": ["nine"]}, 1], 0)
    del questions[1]["question"]
    with pytest.raises(UsageError, match="begins like a file of SQuAD"):
        rows(write(tmp_path / "a.json", document))


def test_brat_s_entities_are_spans(tmp_path):
    write(tmp_path / "one.txt", "Blue\r\nHarbour and Quill Works")
    write(tmp_path / "one.ann", "T1\tORG 0 4;6 13\tBlue Harbour\r\nR1\tOwns Arg1:T1\r\nT2\tX 0 4;24 29\tBlue Works\r\n")
    write(tmp_path / "two.txt", "Nothing.")
    write(tmp_path / "two.ann", "")
    (_, text, spans), second = rows(tmp_path, tagged=True)
    assert [text[span["start"] : span["end"]] for span in spans] == ["Blue\r\nHarbour", "Blue", "Works"]
    assert second == ["two.txt", "Nothing.", []]
    write(tmp_path / "two.txt", "\ufeffAda")
    write(tmp_path / "two.ann", "T1\tPER 1 4\tAda\n")
    write(tmp_path / "unread.txt", "Not yet annotated.")
    assert [(span["start"], span["end"]) for span in rows(tmp_path, tagged=True)[-1][2]] == [(0, 3)]
    assert len([*open_table(tmp_path, tagged=True).rows(blank=True)]) == 3
    write(tmp_path / "two.ann", "T1\tORG four\n")
    with pytest.raises(UsageError, match=r"two.ann, line 1: expected an entity"):
        rows(tmp_path, tagged=True)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(), st.lists, max_leaves=4
)


@given(
    st.lists(st.dictionaries(st.text(), VALUES, max_size=2), max_size=4), st.integers(1, 9), st.sampled_from([None, 1])
)
def test_a_streamed_list_is_what_json_reads_whole(tmp_path_factory, records, at_once, indent):
    text, options = json.dumps(records, indent=indent), table.Options(None, True, "train", frozenset(), "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_AT_ONCE", at_once)
        path = write(tmp_path_factory.getbasetemp() / "list.json", text)
        assert [*json_values.stream_list(path, options)] == records
        with pytest.raises(json.JSONDecodeError) as error:
            json.loads(broken := text[:-1] + "?]")
        with pytest.raises(UsageError, match=f"line {error.value.lineno}, column {error.value.colno}: not valid"):
            list(json_values.stream_list(write(path, broken), options))


def test_a_long_list_is_streamed_and_a_long_object_is_refused(tmp_path, monkeypatch):
    records = json.dumps([{"text": "word " * 2000, "label": "a"}] * 3000)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(records.encode(), 1))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(f'{{"data": {records}}}'.encode(), 1))
    tracemalloc.start()
    count = sum(1 for _ in open_table(tmp_path / "a.json.gz").rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < len(records) / 2) == (3000, True)
    monkeypatch.setattr(json_values, "MAX_DOCUMENT_CHARACTERS", 2_000_000)
    with pytest.raises(UsageError, match=r"may hold 2,000,000 characters. Save its records as JSON Lines"):
        open_table(tmp_path / "b.json.gz")


@pytest.mark.parametrize("form", ["{0}\n{1}\n", "[{0},\n{1}]", '{{"data": [\n{0}, {1}]}}'])
def test_json_may_be_nested_to_a_stated_depth(tmp_path, form):
    def nested(depth):
        return form.format('{"text": "a"}', '{"text": ' + "[" * depth + "]" * depth + "}")

    assert len(rows(write(tmp_path / "a.json", nested(95)))) == 2
    with pytest.raises(UsageError, match=r"a.json, line [12]: JSON may be nested 100 deep"):
        rows(write(tmp_path / "a.json", nested(900)))
    assert isinstance(parse_literal("[" * 900 + "]" * 900), str)


@given(st.text("ab\n", max_size=40))
def test_the_pieces_of_a_text_end_with_a_line_where_one_is_near(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "_PIECE", 5)
        patch.setattr(table, "_REST_OF_LINE", 2)
        pieces = [*pieces_of(io.StringIO(text))]
    assert [piece.text for piece in pieces] == (re.findall(r"(?s).{1,5}(?:[^\n]{0,2}\n)?", text) or [""])
    assert [piece.is_last for piece in pieces] == [piece.is_first for piece in pieces][::-1]
