"""Reading users' files: each kind gives the values that were typed, or a message that names the place."""

import datetime
import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from acctrain import UsageError
from acctrain.files.opening import open_table
from acctrain.files.rows import MAX_ROW_CHARACTERS
from acctrain.files.writing import write_table

KNOWN = ["text", "label", "messages"]
ROWS = [["Lost my card", "card"], ["Café, €5 back", "refund"]]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
BODY = 'Lost my card,card\n"Café, €5 back",refund\n'
CSV = f"text,label\n{BODY}"
TSV = "text\tlabel\nLost my card\tcard\nCafé, €5 back\trefund\n"
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture
def table(tmp_path):
    def make(name, content, **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return open_table(path, **{"known": KNOWN, **options})

    return make


def texts(table):
    return [[row.text(column) for column in range(len(table.columns))] for row in table.rows()]


SAME_ROWS = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "semicolons-bom-crlf.csv": "\ufeff" + TSV.replace("\t", ";").replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "pipes.csv": TSV.replace("\t", "|"),
    "tabs.txt": TSV,
    "commas.txt": CSV,
    "commas.tsv": CSV,
    "sep-line.csv": "sep=~\n" + TSV.replace("\t", "~"),
    "title.csv": f"Support export,\n,\n{CSV}",
    "unpadded-title.csv": f"Support export\nMonday, 3 March\n\n{CSV}",
    "empty-rows.csv": "\n" + CSV.replace("card\n", "card\n,\n \n") + "\n,\n",
    "spaced.csv": 'Text, LABEL \nLost my card, card\n"Café, €5 back", refund',
    "trailing-commas.csv": "text,label\n" + BODY.replace("\n", ",\n"),
    "padded.csv": CSV.replace("\n", ",,\n"),
    "joined.csv": CSV.replace("card\n", "card\ntext,label\n"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": JSONL + "\n",
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(RECORDS),
    "array.json": json.dumps(RECORDS, indent=1),
    "pretty-lines.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "authors": [{"id": 1}], "data": RECORDS}) + "\n",
    "splits.json": json.dumps({"test": RECORDS[:1], "train": RECORDS}),
    "by-id.json": json.dumps(dict(zip("ab", RECORDS, strict=True))),
    "by-column.json": json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_to_save_a_table_gives_the_same_rows(table, name):
    opened = table(name, SAME_ROWS[name])
    assert texts(opened) == ROWS
    assert [opened.find(role, [role], None, "--flag") for role in ("text", "label")] == [0, 1]
    assert not opened.plain_text


REFUSALS = {
    "comma.csv": ("text,label\nHello, you,card\nBye,refund\n", "line 2 has 3 fields"),
    "comma-padded.csv": ("text,label,\nBye,refund,\nHello, you,card\n", "line 3 has 3 fields"),
    "after-two-lines.csv": ('text,label\n"a\nb",c\nd,e,f\n', "line 4 has 3 fields"),
    "open-quote.csv": ('text,label\na,b\n"Lost it,card\nc,d\n', "line 3: a quoted value"),
    "cp1252.csv": (CSV.encode("cp1252"), "--recipe.encoding cp1252"),
    "late-cp1252.csv": ((CSV + "a,b\n" * 100_000).encode() + b"caf\xe9,c\n", r"caf\xe9"),
    "utf16.txt": (TSV.encode("utf-16"), "--recipe.encoding utf-16"),
    "unmarked-utf16.csv": ("text,label\na,b\n".encode("utf-16-le"), "--recipe.encoding utf-16"),
    "cut.jsonl": (JSONL + '{"text": "a", "lab', "line 3, column 15"),
    "broken-first.jsonl": ('{"text": "a",}\n' + JSONL, "line 1"),
    "comma.json": ('[\n{"text": "a"},\n]', "not valid JSON"),
    "list.jsonl": (JSONL + "[1]\n", "line 3: expected an object"),
    "half-emoji.jsonl": (JSONL + '{"text": "\\ud83d"}\n', "line 3: '\\ud83d' is half"),
    "deep.json": ("[" * 100_000, "nested 100 deep"),
    "two-lists.json": (json.dumps({"a": RECORDS, "b": RECORDS}), "several lists of records (a, b)"),
    "nested.jsonl": (JSONL + '{"label": ["a"]}\n', "line 3, column 'label'"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-10], "not a complete gzip file"),
    "empty.csv": ("\n", "is empty"),
    "no-records.json": ("[]", "holds no records"),
    "fake.xlsx": (CSV, "not a readable workbook"),
    "fake.parquet": (CSV, "not a readable Parquet file"),
    "old.xls": (CSV, "Save it as one of"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_input_is_refused_with_its_place(table, name):
    content, expected = REFUSALS[name]
    with pytest.raises(UsageError, match=f"{name}.*{re.escape(expected)}"):
        texts(table(name, content))


@pytest.mark.parametrize(("name", "shape"), [("a.csv", "text\n{}\n"), ("a.jsonl", '{{"text": "{}"}}\n')])
def test_row_size_limit(table, name, shape):
    assert texts(table(name, shape.format("a" * 1_000_000))) == [["a" * 1_000_000]]
    with pytest.raises(UsageError, match="at most 10,000,000 characters"):
        texts(table(name, shape.format("a" * (MAX_ROW_CHARACTERS + 5))))


def test_values_stay_as_typed(table):
    typed = ["NA", "null", "None", "nan", "01", "1.10", "1e3", " padded ", "TRUE"]
    assert texts(table("a.csv", "\n".join(["text", *typed]))) == [[value] for value in typed]
    lines = "".join(f'{{"label": {value}}}\n' for value in ["1", "1.0", "1.10", "1e3", "true", "null", "NaN"])
    assert texts(table("a.jsonl", lines)) == [["1"], ["1.0"], ["1.10"], ["1e3"], ["true"], [""], [""]]


def test_encoding_option(table):
    assert texts(table("a.csv", CSV.encode("cp1252"), encoding="cp1252")) == ROWS
    assert texts(table("a.txt", TSV.encode("utf-16"), encoding="utf-16")) == ROWS
    assert table("a.csv", CSV.encode("utf-8-sig"), encoding="UTF8").columns == ["text", "label"]
    with pytest.raises(UsageError, match=r"^--encoding: 'excel'"):
        table("a.csv", CSV, encoding="excel", flag_prefix="--")


@pytest.mark.parametrize("closing", ['It says "declined', 'A screen of 5"'])
def test_stray_quotes_in_tsv_are_text(table, caplog, closing):
    rows = [['"Lost it', "card"], ["Refund please", "refund"], [closing, "card"]]
    assert texts(table("a.tsv", "\n".join(map("\t".join, [["text", "label"], *rows])))) == rows
    assert "line 2 has a quote" in caplog.text


def test_quoted_tsv_is_unquoted(table):
    assert texts(table("a.tsv", 'text\tlabel\n"Two\nlines, ""so"""\tcard\n')) == [['Two\nlines, "so"', "card"]]


def test_a_single_column_keeps_its_commas(table):
    assert texts(table("a.csv", 'text\nHello, you\n"Bye, you"\nWell; so\n')) == [
        ["Hello, you"],
        ["Bye, you"],
        ["Well; so"],
    ]


def test_short_rows_are_filled_and_reported(table, caplog):
    assert texts(table("a.csv", f"{CSV}Cut off")) == [*ROWS, ["Cut off", ""]]
    assert "line 4" in caplog.text


def test_a_file_without_a_header(table, caplog):
    opened = table("a.csv", BODY)
    with pytest.raises(UsageError, match=r"1 'Lost my card', 2 'card'.*--recipe.text NUMBER.*--recipe.header false"):
        opened.find("text", ["text"], None, "--recipe.text")
    assert opened.find("text", ["text"], "1", "--recipe.text") == 0
    assert "--recipe.header false" in caplog.text
    assert texts(table("a.csv", BODY, header=False)) == ROWS
    with pytest.raises(UsageError, match="line 1 has 3 fields"):
        texts(table("a.csv", f"Hello, you,card\n{BODY}", header=False))


def test_a_label_that_is_a_usual_name_is_not_taken_for_the_header(table):
    assert table("a.csv", "Ring me,call\nSend an SMS,text\nHi,call\n").columns == ["Ring me", "call"]


def test_finding_columns(table):
    opened = table("a.csv", ",Label Text,body,text,Note,note\n0,a,b,c,d,e\n")
    assert opened.find("label", ["label_text"], None, "--l") == 1
    assert [opened.find("text", [], given, "--t") for given in ("BODY", "4", "Note", "note")] == [2, 3, 4, 5]
    assert opened.find("pair", ["pair"], None, "--p", required=False) is None
    for given, problem in [(None, "'body' and 'text' could each"), ("7", "no column '7'"), ("NOTE", "several")]:
        with pytest.raises(UsageError, match=f"{problem}.*3 'body'.*--t NAME"):
            opened.find("text", ["text", "body"], given, "--t", required=False)


def test_an_accent_in_a_name_matches_however_it_is_composed(table):
    assert table("a.csv", "text,cate\u0301gorie\na,b\n").find("label", [], "cat\xe9gorie", "--l") == 1


def test_json_keys_may_come_late_and_values_may_nest(table):
    opened = table("a.jsonl", JSONL + "\n" + json.dumps({"messages": CHAT}))
    last = list(opened.rows())[-1]
    assert (opened.columns, last.values) == (KNOWN, [None, None, CHAT])
    assert last.where.endswith("a.jsonl, line 4")


def test_one_chat_is_one_row(table):
    record = {"messages": CHAT, "tools": [{"name": "a"}, {"name": "b"}]}
    assert [row.values for row in table("a.jsonl", json.dumps(record)).rows()] == [list(record.values())]


@pytest.mark.parametrize(
    "prose",
    [
        "First, a line\n\nThen, another\n",
        "\tAn indent\n\tAnother\n",
        "One\nTwo\nThree\na\ttab\n",
        "One\nTwo\nWell, text, then\n",
        '"An open quote\nand more',
    ],
)
def test_prose_is_not_split(table, prose):
    opened = table("a.txt", prose)
    assert (opened.plain_text, opened.columns, [*opened.pieces(*opened.files)]) == (
        True,
        ["text"],
        [(prose, True, True)],
    )
    assert texts(opened) == [[line] for line in prose.splitlines() if line]


def test_folders_and_globs(table, tmp_path):
    table("data/a.csv", CSV)
    table("data/b.jsonl", '{"Label": "x", "text": "y"}\n')
    for name in ("README.md", ".hidden.csv", "~$a.xlsx", "chart.png"):
        (tmp_path / "data" / name).write_text("not data")
    assert texts(open_table(tmp_path / "data")) == [*ROWS, ["y", "x"]]
    assert texts(open_table(tmp_path / "**/*.csv")) == ROWS
    table("data/c.csv", "text,topic\na,b\n")
    with pytest.raises(UsageError, match=r"c.csv has the columns .*a.csv has"):
        open_table(tmp_path / "data")


def test_fingerprint_follows_content_and_options_only(table):
    first = table("a.csv", CSV).fingerprint
    assert table("moved/b.csv", CSV).fingerprint == first
    assert table("a.csv", CSV, header=False).fingerprint != first
    assert table("a.csv", CSV, encoding="cp1252").fingerprint != first
    assert table("a.csv", CSV.replace("Lost", "Last")).fingerprint != first


@pytest.mark.parametrize(
    ("name", "head", "line"), [("a.csv", "text,label\n", "{},b\n"), ("a.jsonl", "", '{{"a":"{}"}}\n')]
)
def test_rows_are_streamed(table, name, head, line):
    opened = table(name, head + line.format("a" * 1000) * 5000)
    tracemalloc.start()
    count = sum(1 for _ in opened.rows())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 5000
    assert peak < 500_000  # a tenth of the file


def test_workbook(tmp_path, caplog):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    book.active.append(["How to fill this in"])
    sheet = book.create_sheet("Tickets")
    labels = [7, 1.1, 1.25, 3.0, datetime.date(2024, 3, 1), True, None]
    for row in [["Export"], [], ["text", "label"], *(["a", label] for label in labels)]:
        sheet.append(row)
    sheet["B4"].number_format, sheet["B5"].number_format, sheet["B6"].number_format = "000", "0.00", "0.0"
    book.save(tmp_path / "a.xlsx")
    opened = open_table(tmp_path / "a.xlsx", known=KNOWN)
    assert [label for _, label in texts(opened)] == ["007", "1.10", "1.25", "3", "2024-03-01", "true", ""]
    assert next(opened.rows()).where.endswith("sheet 'Tickets', row 4")
    assert "leaving out 'Sheet'" in caplog.text


def test_saved_datasets_and_parquet_give_class_names(tmp_path):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["refund", "card"]))
    train = datasets.Dataset.from_dict({"text": [text for text, _ in ROWS], "label": [1, 0]}, features)
    test = datasets.Dataset.from_dict({"text": ["Unlabelled"], "label": [-1]}, features)
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "saved")
    train.to_parquet(tmp_path / "a.parquet")
    for source in ("saved", "saved/train", "a.parquet"):
        assert texts(open_table(tmp_path / source)) == ROWS
    assert texts(open_table(tmp_path / "saved", split="validation")) == [["Unlabelled", ""]]
    assert open_table(tmp_path / "saved/test").fingerprint != open_table(tmp_path / "saved/train").fingerprint
    with pytest.raises(UsageError, match="no split 'extra', only train, test"):
        open_table(tmp_path / "saved", split="extra")


def test_only_a_dataset_name_goes_to_the_hub(table, tmp_path, monkeypatch):
    import datasets

    asked = []
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(RECORDS))
    monkeypatch.setattr(datasets, "load_dataset", lambda *names: asked.append(names) or splits)
    monkeypatch.chdir(tmp_path)
    table("data/train.csv", CSV)
    for typo in ("data/trian.csv", "dta/train.csv", "data/train", "dta", "data/*.tsv"):
        with pytest.raises(UsageError, match="No such file"):
            open_table(typo)
    with pytest.raises(UsageError, match=r"Did you mean data/train\.csv"):
        open_table("data/trian.csv")
    assert texts(open_table("owner/name:main@test")) == ROWS
    assert asked == [("owner/name", "main")]


def test_reading_imports_nothing_heavy():
    code = "import sys, acctrain.files; assert not {'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_a_row_of_familiar_words_is_data_when_a_header_stands_above_it(table):
    found = table("words.csv", "text,type,source\nfirst,a,b\nsecond,label,messages\n")
    assert [row[0] for row in texts(found)] == ["first", "second"]


def test_an_unquoted_comma_is_found_when_the_last_column_is_empty(table):
    with pytest.raises(UsageError, match="line 3 has 4 fields"):
        texts(table("notes.csv", "text,label,notes\nRefund,refund,\nHello, my card broke,card,\nLost,card,urgent\n"))


EMPTY_ROWS = {
    "lines.csv": "Title\n\ntext,label\n\na,x\n,\nb,y\n\n\n",
    "joined.csv": "text,label\n ,\na,x\ntext,label\nb,y\n",
    "spaces.csv": "text,label\n \na,x\n,\nb,y\n  \n",
    "doubled-returns.csv": "text,label\r\r\n,\r\r\na,x\r\r\n\r\r\nb,y\r\r\n",
    "one-column.csv": 'text\n""\na\n\nb\n',
    "tabs.tsv": "text\tlabel\r\n\t\r\na\tx\r\n\r\nb\ty\r\n",
    "lines.txt": "\na\n  \nb\n\n",
    "lines.jsonl": '{}\n{"text": "a"}\n\n{"text": "b"}\n\n',
    "list.json": '[{}, {"text": "a"}, {}, {"text": "b"}]',
}


@pytest.mark.parametrize("name", [*EMPTY_ROWS, "book.xlsx"])
def test_empty_rows_are_passed_over_unless_they_are_asked_for(table, tmp_path, name):
    if name in EMPTY_ROWS:
        read = table(name, EMPTY_ROWS[name])
    else:
        write_table(tmp_path / name, ["text", "label"], [["", ""], ["a", "x"], ["", ""], ["b", "y"], ["", ""]])
        read = open_table(tmp_path / name, known=KNOWN)
    assert [row.text(0) for row in read.rows()] == ["a", "b"]
    assert [row.text(0) for row in read.rows(blank=True)] == ["", "a", "", "b"]
    assert all(len(row.values) == len(read.columns) for row in read.rows(blank=True))


def test_a_text_file_may_start_with_many_blank_lines(tmp_path):
    (tmp_path / "notes.txt").write_text("\n" * 60 + "__label__a one\n")
    assert [row.values for row in open_table(tmp_path / "notes.txt", labelled=True).rows()] == [["one", ["a"]]]
