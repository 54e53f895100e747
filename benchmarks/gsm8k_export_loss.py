"""Checks a causal-lm run's reported loss against transformers (and peft, for an adapter) alone.

python benchmarks/gsm8k_export_loss.py RUN FILE [--base]    # FILE is what the run was given as --recipe.eval

The export is loaded with no options. For an adapter alone or a 16-bit export, add --dtype float32.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from gsm8k import MODEL, conversations
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-4


@torch.inference_mode()
def held_out_loss(name: str, path: Path, dtype: str) -> float:
    """The mean loss over every answer's tokens and its end token, one unpadded example at a time."""
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
        AutoTokenizer.from_pretrained(name),
    )
    total = count = 0
    for row in conversations(path):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"], return_dict=False)
        answer = whole[len(prompt) : whole.index(tokenizer.eos_token_id, len(prompt)) + 1]
        loss = model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss
        total, count = total + loss.item() * len(answer), count + len(answer)
    return total / count


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--base", action="store_true", help=f"also score {MODEL}, to show what training gained")
    parser.add_argument("--dtype", default="auto", help="the type to load the export in; by default its config's")
    args = parser.parse_args()
    reported = json.loads((args.run / "result.json").read_text())["metrics"]["eval/loss"]
    if args.base:
        print(f"before training  {held_out_loss(MODEL, args.file, 'float32'):.6f}")
    loss = held_out_loss(str(args.run / "model"), args.file, args.dtype)
    print(f"result.json      {reported:.6f}\ntransformers     {loss:.6f}\ndifference       {abs(loss - reported):.1e}")
    sys.exit(abs(loss - reported) > TOLERANCE)


if __name__ == "__main__":
    main()
