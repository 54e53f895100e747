"""XQuAD's questions, split by article, for the benchmarks of translating and of reranking."""

import json
from pathlib import Path
from typing import NamedTuple

TEST_ARTICLES = 8  # the last of 48


class Question(NamedTuple):
    text: str
    passage: str
    is_test: bool


def questions(data: Path, language: str) -> list[Question]:
    """Every language has them in the same order."""
    articles = json.loads((data / f"xquad.{language}.json").read_text())["data"]
    return [
        Question(asked["question"], paragraph["context"], number >= len(articles) - TEST_ARTICLES)
        for number, article in enumerate(articles)
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
    ]
