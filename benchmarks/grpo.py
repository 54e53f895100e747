"""GRPO's samples a second with SmolLM2-135M-Instruct, 8 for each prompt: acctrain against TRL's GRPOTrainer.

python benchmarks/grpo.py --data FOLDER    # holds train.jsonl, from github.com/openai/grade-school-math

`short` asks for a question's numbers as JSON, in 64 tokens, 8 prompts a step. `long` asks the question itself, in 256
tokens, 4 prompts a step. The reward is noise, so every group has a signal and none is spared its backward pass. Both
sides leave out answers that were cut off, and train all weights at a rate too low to change the answers' lengths.
"""

import json
import random
import zlib
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import json_numbers
from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES, LR, TIMED = 8, 1e-7, 2


class Task(NamedTuple):
    template: str
    prompts: int
    max_new_tokens: int


TASKS = {"short": Task(json_numbers.PROMPT, 8, 64), "long": Task("{}", 4, 256)}


def noise(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def rows(task: Task, trial: Trial) -> list[dict[str, Any]]:
    """As many prompts as the steps take, so that all contenders get the same."""
    trial.record_batch_size(task.prompts * SAMPLES)
    with (trial.data / "train.jsonl").open(encoding="utf-8") as file:
        questions = [json.loads(line)["question"] for line in islice(file, 1000)]
    chosen = random.Random(trial.seed).sample(questions, task.prompts * (trial.steps - trial.warmup))
    return [{"prompt": [{"role": "user", "content": task.template.format(question)}]} for question in chosen]


def peer(task: Task, trial: Trial, micro_batch: int, **settings: Any) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=task.prompts * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=task.max_new_tokens,
        mask_truncated_completions=True,
        learning_rate=LR,
        activation_checkpointing=False,
        **settings,
        **trial.peer_arguments(),
    )
    dataset = Dataset.from_list(rows(task, trial))
    GRPOTrainer(MODEL, noise, args=config, train_dataset=dataset, callbacks=[trial.peer_callback()]).train()


def ours(task: Task, trial: Trial) -> None:
    train = trial.folder / "prompts.jsonl"
    train.write_text("".join(json.dumps(row) + "\n" for row in rows(task, trial)))
    fields = {"train": train, "reward": f"{__file__}:noise", "max_new_tokens": task.max_new_tokens, "eval_fraction": 0}
    trial.command("grpo", task.prompts, settings={"lr": LR, "steps": 100}, **fields)


def contenders(name: str, task: Task) -> dict[str, Contender]:
    in_bf16 = {"model_init_kwargs": {"dtype": "bfloat16"}}
    peers = {
        "trl-4": partial(peer, task, micro_batch=4),
        "trl-4-bf16-weights": partial(peer, task, micro_batch=4, **in_bf16),
        "trl-8-bf16-weights": partial(peer, task, micro_batch=8, **in_bf16),
        "trl-4-static-cache": partial(peer, task, micro_batch=4, cache_implementation="static", **in_bf16),
        "trl-4-continuous": partial(peer, task, micro_batch=4, use_transformers_continuous_batching=True, **in_bf16),
    }
    found = {f"{name}-{kind}": Contender(train, 1, TIMED, KEEP_MEMORY) for kind, train in peers.items()}
    return found | {f"{name}-acctrain": Contender(partial(ours, task), 1, TIMED)}


if __name__ == "__main__":
    main({key: one for name, task in TASKS.items() for key, one in contenders(name, task).items()}, SAMPLES, None)
