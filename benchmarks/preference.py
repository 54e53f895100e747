"""DPO throughput with SmolLM2-135M-Instruct, batch 4: acctrain against TRL's DPOTrainer.

python benchmarks/preference.py --data FOLDER    # holds train.jsonl, from github.com/openai/grade-school-math

The pairs are synthetic: GSM8K's answer is chosen, and a copy with other numbers and its steps in another order is
rejected. Each clock starts before the first reference score, so all of that work counts, and no step is a warm-up.
"""

import json
import os
import random
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, STEPS = 4, 5


def corrupted(answer: str, chance: random.Random) -> str:
    """It starts with another step, so the two answers have next to nothing in common that could be computed once."""
    first, *steps, result = answer.split("\n")
    text = "\n".join([*chance.sample(steps, len(steps)), first, result])
    return re.sub(r"\d+", lambda number: str(int(number[0]) + chance.randint(1, 9)), text)


def pairs(data: Path, times: int = 1) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    for line in (data / "train.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        for _ in range(times):
            yield {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": corrupted(row["answer"], chance)}],
            }


def sample(trial: Trial) -> list[dict[str, Any]]:
    """Contenders with as many steps train on the same pairs, once each."""
    return random.Random(trial.seed).sample(list(pairs(trial.data)), BATCH * (trial.steps - trial.warmup))


def write(path: Path, rows: Any) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def peer(trial: Trial, micro_batch: int = BATCH, **settings: Any) -> None:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class Timed(DPOTrainer):
        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            trial.record_step()
            return super()._precompute_ref_logps(*args, **kwargs)

    config = DPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        **settings,
        **trial.peer_arguments() | {"max_steps": trial.steps - trial.warmup},
    )
    callback = trial.peer_callback()
    if not config.precompute_ref_log_probs:
        callback.on_train_begin = callback.on_step_end
    Timed(MODEL, args=config, train_dataset=Dataset.from_list(sample(trial)), callbacks=[callback]).train()


def ours(trial: Trial) -> None:
    """In this process, since the command's log does not say when scoring began. Settings are the defaults."""
    from acctrain import Callback, TrainConfig, Trainer
    from acctrain.recipes import Preference

    class Timed(Preference):
        def reference_scores(self, *args: Any, **kwargs: Any) -> Any:
            if not (trial.folder / "steps.jsonl").exists():
                trial.record_step()
            return super().reference_scores(*args, **kwargs)

    class Clock(Callback):
        def on_step(self, trainer: Any, metrics: Any) -> None:
            trial.record_step()
            if trainer.step == trial.steps - trial.warmup:
                os._exit(0)  # the peers save and export nothing either

    recipe = Timed(model=MODEL, train=write(trial.folder / "pairs.jsonl", sample(trial)), eval_fraction=0)
    config = TrainConfig(output_dir=trial.folder / "run", seed=trial.seed, batch_size=BATCH, precision=trial.precision)
    Trainer(recipe, config, callbacks=[Clock()]).fit()


def flops_per_example(data: Path) -> float:
    """Six for each token and weight that it meets, and two for the reference. A pair's prompt counts once."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), list(pairs(data))
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, return_dict=False
    )
    answers = tokenizer([row[side][0]["content"] for row in rows for side in ("chosen", "rejected")])["input_ids"]
    scored = sum(len(answer) + 2 for answer in answers)
    blocks, head = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49152
    return 8 * (blocks * (sum(map(len, prompts)) + scored) + head * scored) / len(rows)


def contender(train: Any, environment: Any = None) -> Contender:
    """The one untimed step stands for the start of the clock."""
    return Contender(train, 1, STEPS, environment or {})


_FAST = {"activation_checkpointing": False, "precompute_ref_log_probs": True, "pad_to_multiple_of": 16}
CONTENDERS = {
    "trl": Contender(peer, 1, 2),
    "trl-1x4-precomputed-malloc": contender(partial(peer, micro_batch=1, **_FAST), KEEP_MEMORY),
    "trl-2x2-precomputed-malloc": contender(partial(peer, micro_batch=2, **_FAST), KEEP_MEMORY),
    "acctrain": contender(ours),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, flops_per_example)
