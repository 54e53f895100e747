"""What wrote the run folders beside this file, with the package as it was at 5f00c34 first on the path.

    ACCELERATE_USE_CPU=true PYTHONPATH=OLD_CHECKOUT:tests python tests/stored/5f00c34/make.py

Their files have what later releases read otherwise. Each run is made twice. One is paused at step 3 and kept as NAME/.
The other is unbroken, and NAME.json has its command and its metrics.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import openpyxl
from harness import rows_of
from tiny_models import _SIZES, save_decoder, save_encoder, write_jsonl
from toys import StopAt

from acctrain import Trainer
from acctrain.cli import main

HERE = Path(__file__).resolve().parent
SETTINGS = "--output-dir . --steps 6 --batch-size 8 --precision fp32 --log-every 1 --eval-every 2 --recipe.model base"


def sheets():
    """Two like sheets, with copies, a long text, two spellings of one number, whole-number amounts and a total."""
    save_encoder(Path("base"))
    rows = [(f"{'ITEM' if number % 2 else 'item'} {number // 2}", 7 * number) for number in range(40)]
    rows += [("start" + "-" * 600 + "end", 14), ("again", "7.0")]
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("More")):
        for row in [("text", "score"), *rows, ("Total", sum(float(value) for _, value in rows))]:
            sheet.append(row)
    book.save("train.xlsx")
    return "text-classification --recipe.train train.xlsx"


def verdicts():
    """Answers that are labelled false, questions that recur, and an answer of over 1,024 tokens."""
    save_decoder(Path("base"))
    rows = [
        {"prompt": f"Q{n % 12}", "completion": f"A{n}" * (1 + 400 * (n == 20)), "label": n % 3 > 0} for n in range(24)
    ]
    return f"causal-lm --recipe.train {write_jsonl(Path('train.jsonl'), rows)}"


def train(case, folder, callbacks):
    folder.mkdir()
    start = Trainer.__init__
    with chdir(folder), patch.object(Trainer, "__init__", lambda *given: start(*given, callbacks=callbacks)):
        command = f"train {case()} {SETTINGS}"
        assert main(command.split()) == 0
    return command


if __name__ == "__main__":
    _SIZES.update(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, max_position_embeddings=1300)
    for case in (sheets, verdicts):
        with tempfile.TemporaryDirectory() as scratch:
            command = train(case, whole := Path(scratch, "whole"), [])
            metrics = [{name: row[name] for name in row if "/" in name} for row in rows_of(whole)]
        train(case, folder := HERE / case.__name__, [StopAt(3)])
        (HERE / f"{case.__name__}.json").write_text(
            json.dumps({"command": command, "metrics": metrics}, indent=1) + "\n"
        )
