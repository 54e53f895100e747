"""Training throughput on XQuAD with ms-marco-MiniLM-L6-v2, batch 32: acctrain against CrossEncoderTrainer.

python benchmarks/reranker.py --data FOLDER    # holds xquad.en.json

Each question has its own passage and another's, and every contender trains on those with binary cross-entropy.
"""

import random
from functools import partial
from pathlib import Path

import xquad
from contest import KEEP_MEMORY, Contender, Trial, main
from embedding import write

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
BATCH = 32
SWEEP = 12  # Each contender is timed over exactly one pass through so many batches.


def judged_pairs(data: Path) -> list[tuple[str, str, float]]:
    generator = random.Random(0)
    questions = list({one.text: one for one in xquad.questions(data, "en") if not one.is_test}.values())
    pairs = []
    for question in generator.sample(questions, SWEEP * BATCH // 2):
        other = generator.choice([one.passage for one in questions if one.passage != question.passage])
        pairs += [(question.text, question.passage, 1.0), (question.text, other, 0.0)]
    return generator.sample(pairs, len(pairs))


def peer(trial: Trial, *, grouped: bool = False, micro_batch: int = BATCH, attention: str = "sdpa") -> None:
    """It has no sampler that groups by length, so the grouped one gets all its pairs sorted."""
    from datasets import Dataset
    from sentence_transformers import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
    from sentence_transformers.base.sampler import DefaultBatchSampler
    from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss

    model = CrossEncoder(MODEL, model_kwargs={"attn_implementation": attention})
    pairs = judged_pairs(trial.data)
    options = trial.peer_arguments() | {"gradient_accumulation_steps": BATCH // micro_batch}
    if grouped:
        order = sorted(range(len(pairs)), key=lambda place: -len(model.tokenizer(*pairs[place][:2])["input_ids"]))
        options["batch_sampler"] = lambda _, **given: DefaultBatchSampler(order, given["batch_size"], False)
    CrossEncoderTrainer(
        model,
        CrossEncoderTrainingArguments(per_device_train_batch_size=micro_batch, **options),
        train_dataset=Dataset.from_list([dict(zip(("query", "passage", "label"), one, strict=True)) for one in pairs]),
        loss=BinaryCrossEntropyLoss(model),
        callbacks=[trial.peer_callback()],
    ).train()


def ours(trial: Trial) -> None:
    train = write(trial.folder / "pairs.csv", ("query", "passage", "label"), judged_pairs(trial.data))
    trial.command("reranker", BATCH, model=MODEL, train=train, eval_fraction=0)


CONTENDERS = {
    "cross-encoder": Contender(peer, 1, 3),
    "cross-encoder-grouped-malloc": Contender(partial(peer, grouped=True), 2, SWEEP, KEEP_MEMORY),
    "cross-encoder-grouped-eager-quarters-malloc": Contender(
        partial(peer, grouped=True, micro_batch=8, attention="eager"), 2, SWEEP, KEEP_MEMORY
    ),
    "acctrain": Contender(ours, 2, SWEEP),
}

if __name__ == "__main__":
    main(CONTENDERS, BATCH, None)
