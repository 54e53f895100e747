"""What wrote the run folders beside this file, which are of the recipes that 1.2 adds.

    ACCELERATE_USE_CPU=true PYTHONPATH=tests python tests/stored/1.2/make.py

Each run is made twice. One is paused at step 3 and kept as NAME/. The other is unbroken, and NAME.json has its command
and its metrics.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

from harness import rows_of
from tiny_models import _SIZES, save_decoder, save_encoder, save_t5, save_whisper, write_jsonl, write_tone
from toys import StopAt

from acctrain import Trainer
from acctrain.cli import main

HERE = Path(__file__).resolve().parent
SETTINGS = (
    "--output-dir . --steps 6 --batch-size 4 --lr 0.001 --precision fp32 --log-every 1 --eval-every 2 "
    "--recipe.model base --recipe.train train.jsonl --recipe.eval eval.jsonl"
)


def seq2seq():
    save_t5(Path("base"))
    rows = [{"source": f"{n}+1", "target": [f"is {n + 1}", f"{n + 1}"]} for n in range(14)]
    return "seq2seq --recipe.prefix sum: --recipe.lora_rank 2", rows


def speech():
    save_whisper(Path("base"))
    rows = [{"audio": write_tone(Path(f"{n}.flac"), 200 + 90 * n, 0.1, 8000), "text": f"tone {n}"} for n in range(14)]
    return "speech-recognition --recipe.language de", rows


def reranker():
    save_encoder(Path("base"))
    return "reranker", [{"query": f"{n}+1", "passage": f"is {n + 1}"} for n in range(14)]


def grades():
    save_encoder(Path("base"))
    return "embedding", [{"sentence1": f"a{n}", "sentence2": f"{n * n}b", "score": n % 6} for n in range(14)]


def grpo():
    save_decoder(Path("base"))
    rows = [{"question": f"{n}+1", "answer": f"{n % 3}"} for n in range(14)]
    return "grpo --recipe.reward number --recipe.max_new_tokens 12", rows


def train(case, folder, callbacks):
    folder.mkdir()
    start = Trainer.__init__
    with chdir(folder), patch.object(Trainer, "__init__", lambda *given: start(*given, callbacks=callbacks)):
        words, rows = case()
        write_jsonl(Path("train.jsonl"), rows[6:])
        write_jsonl(Path("eval.jsonl"), rows[:6])
        command = f"train {words} {SETTINGS}"
        assert main(command.split()) == 0
    return command


if __name__ == "__main__":
    _SIZES.update(hidden_size=16, num_hidden_layers=1)
    for case in (seq2seq, speech, reranker, grades, grpo):
        with tempfile.TemporaryDirectory() as scratch:
            command = train(case, whole := Path(scratch, "whole"), [])
            metrics = [{name: row[name] for name in row if "/" in name} for row in rows_of(whole)]
        train(case, HERE / case.__name__, [StopAt(3)])
        (HERE / f"{case.__name__}.json").write_text(
            json.dumps({"command": command, "metrics": metrics}, indent=1) + "\n"
        )
