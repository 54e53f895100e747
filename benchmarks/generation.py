"""Greedy answers to GSM8K's first test questions: `acctrain predict` against transformers' pipeline.

python benchmarks/generation.py --data FOLDER    # holds test.jsonl

The pipeline gets the questions sorted by length, and the allocator setting that acctrain turns on by itself. Each batch
size is timed on one batch, and the fastest then answers all. Imports are left out. acctrain's time includes loading the
model and reading and writing the files; the peer's does not.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from transformers import pipeline

from acctrain.cli import main as command
from acctrain.launching.cpu import reusing_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[16, 32, 64, 100])
    args = parser.parse_args()
    lines = (args.data / "test.jsonl").read_text().splitlines()[: args.questions]
    peer = pipeline("text-generation", args.model, dtype="float32")
    peer.tokenizer.padding_side = "left"
    questions = sorted(
        (json.loads(line)["question"] for line in lines), key=lambda text: len(peer.tokenizer.encode(text))
    )

    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "questions.jsonl"), Path(folder, "answers.jsonl")
        source.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
        start = time.perf_counter()
        command(["predict", args.model, str(source), "-o", str(output), f"--max-new-tokens={args.max_new_tokens}"])
        own_seconds = time.perf_counter() - start
        ours = [json.loads(line)["generated_response"] for line in output.read_text().splitlines()]
    print(f"| acctrain | {own_seconds:.0f} s |", flush=True)

    @reusing_memory()
    def answer(some: list[str], size: int) -> tuple[list[str], float]:
        chats = [[{"role": "user", "content": question}] for question in some]
        start = time.perf_counter()
        outputs = peer(chats, batch_size=size, do_sample=False, max_new_tokens=args.max_new_tokens)
        return [one[0]["generated_text"][-1]["content"].strip() for one in outputs], time.perf_counter() - start

    paces = {}
    for size in args.batch_sizes if len(args.batch_sizes) > 1 else ():
        middle = max(len(questions) - size, 0) // 2
        paces[size] = answer(questions[middle : middle + size], size)[1] / min(size, len(questions))
        print(f"| pipeline, one batch of {size} | {paces[size]:.2f} s a question |", flush=True)
    best = min(paces, key=paces.__getitem__, default=args.batch_sizes[0])
    theirs, seconds = answer(questions, best)
    print(f"| pipeline, batches of {best} | {seconds:.0f} s |")
    same = sum(one == other for one, other in zip(ours, theirs, strict=True))
    print(f"acctrain is {seconds / own_seconds:.2f} times as fast, and {same} of {len(ours)} answers are the same.")


if __name__ == "__main__":
    main()
