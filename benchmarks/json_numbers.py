"""A task with a checkable answer, for grpo: list the numbers of a GSM8K question in a given JSON form.

    python benchmarks/json_numbers.py --data DATA/gsm8k --output numbers

That writes `numbers/train.jsonl`, from the first training questions, and `numbers/test.jsonl`, from all test
questions. The rewards are `has_the_form` and `is_right` of this file, with the weights 0.5 and 0.5.
"""

import argparse
import json
import re
from pathlib import Path

PROMPT = 'Text: {}\n\nReply with JSON only, in the form {{"numbers": [...]}}, listing the numbers in the text.'
NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def listed(text):
    """The numbers of an answer that is nothing but the JSON object that was asked for, or else None."""
    try:
        value = json.loads(text)
    except ValueError:
        return None
    numbers = value["numbers"] if isinstance(value, dict) and value.keys() == {"numbers"} else None
    return numbers if isinstance(numbers, list) and all(type(one) in (int, float) for one in numbers) else None


def has_the_form(completions, **_):
    return [float(listed(text) is not None) for text in completions]


def is_right(completions, numbers, **_):
    return [float(listed(text) == right) for text, right in zip(completions, numbers, strict=True)]


def rows(path):
    """The questions that have a number in digits."""
    with path.open(encoding="utf-8") as file:
        for question in (json.loads(line)["question"] for line in file):
            if numbers := [float(found.replace(",", "")) for found in NUMBER.findall(question)]:
                yield {"prompt": PROMPT.format(question), "numbers": numbers}


def write(data, output, prompts):
    output.mkdir(parents=True, exist_ok=True)
    for split, most in (("train", prompts), ("test", None)):
        chosen = list(rows(data / f"{split}.jsonl"))[:most]
        (output / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in chosen))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--prompts", type=int, default=600, help="how many training questions to take")
    args = parser.parse_args()
    write(args.data, args.output, args.prompts)
