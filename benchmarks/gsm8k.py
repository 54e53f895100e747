"""Training throughput on GSM8K with SmolLM2-135M-Instruct, batch 8: acctrain against TRL's SFTTrainer.

python benchmarks/gsm8k.py --data FOLDER    # holds train.jsonl, from github.com/openai/grade-school-math
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 8


def conversations(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in map(json.loads, file)
        ]


def peer(trial: Trial, micro_batch: int = BATCH, passes: int = 0, **settings: Any) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    # TRL tokenises its whole dataset at each start, so it gets a random sample that outlasts the trial.
    examples = Dataset.from_list(conversations(trial.data / "train.jsonl")).shuffle(trial.seed).take(400)
    config = SFTConfig(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=passes or BATCH // micro_batch,
        gradient_checkpointing=False,
        **settings,
        **trial.peer_arguments(),
    )
    trainer = SFTTrainer(MODEL, config, train_dataset=examples, callbacks=[trial.peer_callback()])
    if config.packing:
        trial.record_batch_size(micro_batch * passes * len(examples) / len(trainer.train_dataset))
    trainer.train()


def ours(trial: Trial) -> None:
    trial.command("causal-lm", BATCH, model=MODEL, train=trial.data / "train.jsonl")


def flops_per_example(data: Path) -> float:
    """Six for each real token and weight of the blocks, and six for each scored token and weight of the head."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = conversations(data / "train.jsonl")
    chats = tokenizer.apply_chat_template([row["prompt"] + row["completion"] for row in rows], return_dict=False)
    answers = tokenizer([row["completion"][0]["content"] for row in rows])["input_ids"]
    blocks, head = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536), 576 * 49152
    return 6 * (blocks * sum(map(len, chats)) + head * sum(len(answer) + 1 for answer in answers)) / len(rows)


def tuned(**settings: Any) -> Contender:
    return Contender(partial(peer, **settings), 2, 15, KEEP_MEMORY)


# Rows of 512 tokens, three to a step, hold about eight examples. With one length, the model is compiled once.
PACKED: dict[str, Any] = {"micro_batch": 1, "passes": 3, "packing": True, "max_length": 512}


CONTENDERS = {
    "trl": Contender(peer, 1, 4),
    "trl-1x8-malloc": tuned(micro_batch=1),
    "trl-2x4-flat-malloc": tuned(micro_batch=2, padding_free=True, max_length=None),
    "trl-2x4-rebalance-malloc": tuned(micro_batch=2, train_sampling_strategy="batch_rebalance"),
    "trl-packed-malloc": tuned(**PACKED),
    "trl-packed-compiled-malloc": tuned(**PACKED, pad_to_multiple_of=512, torch_compile=True),
    "acctrain": Contender(ours, 2, 15),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, flops_per_example)
