"""Finding the place in metrics.jsonl from which a job goes on."""

import json

from hypothesis import given
from hypothesis import strategies as st
from toys import StopAt, Toy, fit

from acctrain.folder import history
from acctrain.folder.history import History, last_line, read_history

JUNK = st.sampled_from(["", "", "", "\n", '{"step": 3, "torn\n', "[]\n"])


@given(st.lists(st.tuples(st.integers(0, 30), JUNK)), st.integers(-1, 31), st.sampled_from(["", '{"step": 9']))
def test_a_job_keeps_exactly_the_lines_up_to_its_step(tmp_path_factory, lines, step, torn):
    path = tmp_path_factory.getbasetemp() / "metrics.jsonl"
    rows = dict(sorted(lines))
    path.write_text("".join(f"{json.dumps({'step': number})}\n{junk}" for number, junk in rows.items()) + torn)
    file = History(path, last_line(path, step))
    for value in (1, 2):
        file.write({"step": step, f"value {value}": value})
    file.close()
    earlier = [{"step": number} for number in rows if number < step]
    assert list(read_history(path)) == [*earlier, {"step": step, "value 1": 1, "value 2": 2}]


def test_a_resume_reads_few_lines_of_a_long_history(tmp_path, monkeypatch):
    fit(Toy(), tmp_path, StopAt(2), steps=4)
    path, parse, parsed = tmp_path / "metrics.jsonl", history._parse, []
    path.write_bytes(earlier := b'{"step": 0}\n' * 100_000 + path.read_bytes())
    monkeypatch.setattr(history, "_parse", lambda line: parsed.append(line) or parse(line))
    fit(Toy(), tmp_path, steps=4)
    assert len(parsed) < 100 and path.read_bytes().startswith(earlier)
