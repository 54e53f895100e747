"""Training throughput on WNUT-17 with roberta-base, batch 16: acctrain against transformers' Trainer.

python benchmarks/wnut17.py --data FOLDER    # holds wnut17train.conll, from github.com/leondz/emerging_entities_17
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "FacebookAI/roberta-base"
BATCH = 16
FILE = "wnut17train.conll"


def sentences(file: Path) -> list[list[list[str]]]:
    """Each as its words with their tags."""
    blocks = re.split(r"\n\s*\n", file.read_text(encoding="utf-8").strip())
    return [[line.split("\t") for line in block.split("\n")] for block in blocks]


def tokenized(data: Path) -> tuple[Any, list[dict[str, Any]], int]:
    """As in transformers' guide to token classification: only a word's first token has a label."""
    from transformers import AutoTokenizer

    parsed = sentences(data / FILE)
    names = sorted({tag for sentence in parsed for _, tag in sentence})
    tokenizer = AutoTokenizer.from_pretrained(MODEL, add_prefix_space=True)
    examples = []
    for sentence in parsed:
        encoded = tokenizer([word for word, _ in sentence], is_split_into_words=True)
        words = encoded.word_ids()
        labels = [
            -100 if word in (None, before) else names.index(sentence[word][1])
            for before, word in zip([None, *words], words, strict=False)
        ]
        examples.append({**encoded, "labels": labels})
    return tokenizer, examples, len(names)


def peer(trial: Trial, multiple: int | None = None, **settings: Any) -> None:
    from transformers import (
        AutoModelForTokenClassification,
        DataCollatorForTokenClassification,
        Trainer,
        TrainingArguments,
    )

    tokenizer, examples, labels = tokenized(trial.data)
    Trainer(
        AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=labels),
        TrainingArguments(per_device_train_batch_size=BATCH, **settings, **trial.peer_arguments()),
        train_dataset=examples,
        data_collator=DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=multiple),
        callbacks=[trial.peer_callback()],
    ).train()


def ours(trial: Trial) -> None:
    trial.command("token-classification", BATCH, model=MODEL, train=trial.data / FILE)


def flops_per_example(data: Path) -> float:
    """Six for each real token and each weight of the encoder's matrices."""
    _, examples, _ = tokenized(data)
    return 6 * 12 * 12 * 768**2 * sum(len(example["input_ids"]) for example in examples) / len(examples)


# group_by_length runs from long to short over 50 batches at a time, so it is timed over exactly one such sweep.
grouped = partial(peer, train_sampling_strategy="group_by_length")
CONTENDERS = {
    "trainer": Contender(peer, 2, 10),
    "trainer-grouped-malloc": Contender(grouped, 3, 50, KEEP_MEMORY),
    "acctrain": Contender(ours, 3, 40),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, flops_per_example)
