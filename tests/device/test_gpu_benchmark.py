"""benchmarks/gpu.py, in its rehearsal."""

import subprocess
import sys

import pytest
from harness import ROOT


@pytest.mark.long
@pytest.mark.timeout(620)
def test_the_rehearsal_reports_on_each_trial_and_each_file_of_gpu_tests():
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if line[:2] == "| "]
    timed = [row[1] for row in rows if row[2].replace(",", "").isdigit() and len(row) == 6]
    assert timed == ["acctrain", "Trainer", *["acctrain", "Trainer", "TRL"] * 2]
    assert "The other saved the last update" in done.stdout
    skipped = {row[0] for row in rows if row[1:3] == ["0", "0"] and int(row[3])}
    assert skipped == {path.relative_to(ROOT).as_posix() for path in (ROOT / "tests").rglob("*_gpu.py")}
