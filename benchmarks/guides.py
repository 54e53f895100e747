"""Follow the guides in docs/guides as a reader would, and print what their commands and their Python give.

python benchmarks/guides.py --data FOLDER --output FOLDER [labels chat ...]

The data folder holds banking77/, gsm8k/, wnut17/, omniglot/, xquad/ and fsdd/. Each guide runs in a folder of its own,
with the `acctrain` and the `python` that are on the path, so this also tries a wheel or an install from a URL.
"""

import argparse
import csv
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import gains
import json_numbers
import preference
import speech
import xquad

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


def write_lines(path: Path, lines: Iterable[Any]) -> None:
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines), "utf-8")


def labels(data: Path, folder: Path) -> None:
    for name in ("train.csv", "test.csv"):
        shutil.copy(data / "banking77" / name, folder)


def entities(data: Path, folder: Path) -> None:
    shutil.copy(data / "wnut17/wnut17train.conll", folder / "train.conll")
    shutil.copy(data / "wnut17/emerging.test.annotated", folder / "test.conll")


def pictures(data: Path, folder: Path) -> None:
    shutil.unpack_archive(data / "omniglot/images_background_small1.zip", folder)
    (folder / "images_background_small1").rename(folder / "train")
    for drawing in list(folder.glob("train/*/*/*_20.png")):  # The twentieth drawing of each character
        target = folder / "test" / drawing.relative_to(folder / "train")
        target.parent.mkdir(parents=True)
        drawing.rename(target)


def chat(data: Path, folder: Path) -> None:
    for split, count in (("train", 200), ("test", 30)):
        write_lines(folder / f"{split}.jsonl", (data / f"gsm8k/{split}.jsonl").read_text("utf-8").splitlines()[:count])


def preferences(data: Path, folder: Path) -> None:
    pairs = islice(preference.pairs(data / "gsm8k"), 110)
    rows = [{name: turn["content"] for name, (turn,) in pair.items()} for pair in pairs]
    write_lines(folder / "train.jsonl", rows[:90])
    write_lines(folder / "test.jsonl", rows[90:])


def rewards(data: Path, folder: Path) -> None:
    for split, count in (("train", 200), ("test", 30)):
        write_lines(folder / f"{split}.jsonl", islice(json_numbers.rows(data / f"gsm8k/{split}.jsonl"), count))
    shutil.copy(json_numbers.__file__, folder)


def translating(data: Path, folder: Path) -> None:
    for language in ("en", "de"):
        questions = xquad.questions(data / "xquad", language)
        for split in ("train", "test"):
            texts = (" ".join(one.text.split()) for one in questions if one.is_test == (split == "test"))
            write_lines(folder / f"{split}.{language}", texts)


def spoken(data: Path, folder: Path) -> None:
    recordings = speech.recordings(data / "fsdd", folder)
    for split, takes in (("train", range(5, 10)), ("test", range(1))):
        rows = [(one.path.relative_to(folder), one.text) for one in recordings if one.take in takes]
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("audio", "text"), *rows])


def reranking(data: Path, folder: Path) -> None:
    rows = gains.messages(data / "banking77", folder).fields["train"].read_text().splitlines()
    write_lines(folder / "train.jsonl", rows[::5])
    write_lines(folder / "test.jsonl", rows[1::50])


FILES = {
    "labels": labels,
    "chat": chat,
    "entities": entities,
    "pictures": pictures,
    "search": labels,
    "reranking": reranking,
    "preferences": preferences,
    "rewards": rewards,
    "translating": translating,
    "speech": spoken,
}


def follow(guide: str, folder: Path) -> None:
    """Run each line that follows a `$`, and each block of Python."""
    for language, block in re.findall(r"^```(console|py)\n(.*?)^```", guide, re.DOTALL | re.MULTILINE):
        if language == "py":
            commands = {"python": ["python", "-c", block]}
        else:
            lines = re.findall(r"^\$ (.*)", block.replace("\\\n", ""), re.MULTILINE)
            commands = {line: ["bash", "-o", "pipefail", "-c", line] for line in lines}
        for line, words in commands.items():
            print(f"$ {line}", flush=True)
            subprocess.run(words, cwd=folder, stderr=sys.stdout, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guides", nargs="*", default=list(FILES))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True, help="a new folder for the files and the runs")
    args = parser.parse_args()
    for name in args.guides:
        (folder := args.output / name).mkdir(parents=True)
        FILES[name](args.data, folder)
        follow((GUIDES / f"{name}.md").read_text("utf-8"), folder)


if __name__ == "__main__":
    main()
