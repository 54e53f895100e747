"""Writing tables, and round trips: whatever a well-behaved program writes is read back as it was."""

import csv
import json
import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from acctrain import UsageError
from acctrain.files import open_table, write_table

COLUMNS = ["text", "label"]
FORMATS = [".csv", ".tsv", ".jsonl", ".xlsx", ".parquet"]

pieces = st.sampled_from([*",;|\t\"'\n\r \\\0é€😀\u2028", "\r\n", "a", "NA", "1.10", "_x000D_", "sep=", "text"])
awkward = st.lists(pieces, max_size=6).map("".join)
tables = st.lists(st.tuples(awkward, st.sampled_from(["card", "01", "None", "a, b"])).map(list), min_size=1, max_size=8)


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None)


def reads_two_ways_as_tsv(rows):
    """A quoted value with a tab in each of its lines but the last is also two good rows with stray quotes."""
    return any(re.fullmatch(r"([^\t\r\n]*\t[^\t\r\n]*(\r\n?|\n))+[^\t\r\n]*", text) for text, _ in rows)


def read(path):
    table = open_table(path, known=COLUMNS)
    assert table.columns == COLUMNS
    return [[row.text(0), row.text(1)] for row in table.rows()]


@seeded(300)
@given(tables, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.booleans())
def test_any_csv_dialect_is_read_back(tmp_path_factory, rows, delimiter, quoting, title):
    assume(not (delimiter == "\t" and reads_two_ways_as_tsv(rows)))
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([["Export", ""]] * title + [COLUMNS, *rows])
    assert read(path) == rows


@pytest.mark.parametrize("suffix", FORMATS)
@seeded(40)
@given(tables)
def test_what_is_written_is_read_back(tmp_path_factory, suffix, rows):
    assume(not (suffix == ".tsv" and reads_two_ways_as_tsv(rows)))
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    rows = [[f"a{text}", label] for text, label in rows]  # the first character could make it a formula
    write_table(path, COLUMNS, iter(rows))
    assert read(path) == rows


def test_formulas_stay_text(tmp_path, capsys):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1"]
    rows = [[text, "-1.5"] for text in formulas]
    write_table(None, ["=name", "n"], rows)
    printed = list(csv.reader(capsys.readouterr().out.splitlines()))
    assert printed == [["'=name", "n"], *([f"'{text}", "-1.5"] for text in formulas)]

    write_table(tmp_path / "a.xlsx", COLUMNS, rows)
    sheet = pytest.importorskip("openpyxl").load_workbook(tmp_path / "a.xlsx").active
    assert [(cell.value, cell.data_type) for cell in sheet["A"][1:]] == [(text, "s") for text in formulas]


def test_json_values_keep_their_types_and_spelling(tmp_path):
    line = '{"id": 12345678901234567890, "price": 1.10, "ok": true, "tags": ["é"], "note": null}\n'
    (tmp_path / "in.jsonl").write_text(line, encoding="utf-8")
    table = open_table(tmp_path / "in.jsonl")
    for suffix in FORMATS:
        write_table(tmp_path / f"out{suffix}", table.columns, (row.values for row in table.rows()))
        assert next(open_table(tmp_path / f"out{suffix}").rows()).text(0) == "12345678901234567890"
    assert (tmp_path / "out.jsonl").read_text(encoding="utf-8") == line
    assert (tmp_path / "out.csv").read_text(encoding="utf-8").endswith(',1.10,true,"[""é""]",\n')


def test_a_repeated_column_is_not_lost(tmp_path):
    write_table(tmp_path / "a.jsonl", ["a", "a"], [[1, 2]])
    assert json.loads((tmp_path / "a.jsonl").read_text()) == {"a": 1, "a_": 2}


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_failure_leaves_the_old_file(tmp_path, suffix):
    def rows():
        yield ["a", "b"]
        raise KeyboardInterrupt

    path = tmp_path / f"a{suffix}"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(path, COLUMNS, rows())
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_refusals(tmp_path):
    (tmp_path / "file").touch()
    for name in ("a.pdf", "file/a.csv"):
        rows = iter([["a", "b"]])
        with pytest.raises(UsageError, match="Cannot write"):
            write_table(tmp_path / name, COLUMNS, rows)
        assert list(rows) == [["a", "b"]]
    with pytest.raises(UsageError, match="Row 2 does not fit a workbook"):
        write_table(tmp_path / "a.xlsx", COLUMNS, [["a" * 40_000, "b"]])
