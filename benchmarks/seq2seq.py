"""Training throughput on SciTLDR with flan-t5-small, batch 16: acctrain against Seq2SeqTrainer.

python benchmarks/seq2seq.py --data FOLDER    # holds SciTLDR's train.jsonl.gz
"""

import gzip
import json
from functools import partial
from pathlib import Path
from typing import Any

from contest import KEEP_MEMORY, Contender, Trial, main

MODEL = "google/flan-t5-small"
PREFIX = "summarize: "
BATCH = 16
SWEEP = 12  # The grouped peer gets so many batches of examples, and is timed over exactly one pass through them.


def papers(file: Path) -> list[tuple[str, list[str]]]:
    """Each abstract with its right summaries."""
    with gzip.open(file, "rt", encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [(" ".join(map(str.strip, row["source"])), [*map(str.strip, row["target"])]) for row in rows]


def timed_papers(data: Path) -> list[dict[str, Any]]:
    return [{"source": source, "target": targets[0]} for source, targets in papers(data / "train.jsonl.gz")[::10]][
        : SWEEP * BATCH
    ]


def peer(trial: Trial, *, grouped: bool = False, micro_batch: int = BATCH, attention: str | None = None) -> None:
    import transformers
    from datasets import Dataset

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL, attn_implementation=attention)
    rows = [dict(tokenizer(PREFIX + row["source"], text_target=row["target"])) for row in timed_papers(trial.data)]
    arguments = transformers.Seq2SeqTrainingArguments(
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        train_sampling_strategy="group_by_length" if grouped else "random",
        **trial.peer_arguments(),
    )
    transformers.Seq2SeqTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(rows),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8),
        callbacks=[trial.peer_callback()],
    ).train()


def ours(trial: Trial) -> None:
    train = trial.folder / "papers.jsonl"
    train.write_text("".join(json.dumps(row) + "\n" for row in timed_papers(trial.data)))
    trial.command("seq2seq", BATCH, model=MODEL, train=train, prefix=PREFIX, eval_fraction=0)


CONTENDERS = {
    "trainer": Contender(peer, 1, 4),
    "trainer-grouped-malloc": Contender(partial(peer, grouped=True), 2, SWEEP, KEEP_MEMORY),
    "trainer-grouped-eager-malloc": Contender(partial(peer, grouped=True, attention="eager"), 2, SWEEP, KEEP_MEMORY),
    "trainer-grouped-eager-halves-malloc": Contender(
        partial(peer, grouped=True, attention="eager", micro_batch=8), 2, SWEEP, KEEP_MEMORY
    ),
    "trainer-grouped-eager-quarters-malloc": Contender(
        partial(peer, grouped=True, attention="eager", micro_batch=4), 2, SWEEP, KEEP_MEMORY
    ),
    "acctrain": Contender(ours, 2, SWEEP),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, None)
