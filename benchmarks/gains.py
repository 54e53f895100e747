"""What ten minutes gain with seq2seq, speech-recognition and reranker, on their defaults.

python benchmarks/gains.py summaries --data FOLDER      # SciTLDR; or prompted_summaries, with "summarize: "
python benchmarks/gains.py translation --data FOLDER    # XQuAD's questions, from English to German
python benchmarks/gains.py digits --data FOLDER         # spoken digits, on takes 0 to 4
python benchmarks/gains.py new_speaker --data FOLDER    # the same, on a speaker who is left out
python benchmarks/gains.py passages --data FOLDER       # XQuAD's passages, with mined negatives
python benchmarks/gains.py messages --data FOLDER       # Banking77, as finding a message of the same intent

The real command trains, and chooses its best weights on part of the training file. The base model and the export are
then scored without acctrain, on test data that has chosen nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import quality
import reranker
import seq2seq
import speech
import xquad

CANDIDATES = 20  # that a first search finds for each test query


class Job(NamedTuple):
    recipe: str
    base: str
    fields: dict[str, Any]
    score: Callable[[str], dict[str, float]]


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def score_texts(prefix: str, examples: list[tuple[str, list[str]]], name: str) -> dict[str, float]:
    import sacrebleu
    from rouge_score.rouge_scorer import RougeScorer
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    limit = {} if model.generation_config.max_length else {"max_new_tokens": 128}  # The base would stop at 20.
    examples = sorted(examples, key=lambda example: len(example[0]))
    texts = []
    for start in range(0, len(examples), 32):
        sources = [prefix + source for source, _ in examples[start : start + 32]]
        inputs = tokenizer(sources, padding=True, return_tensors="pt")
        texts += tokenizer.batch_decode(model.generate(**inputs, **limit), skip_special_tokens=True)
    references = [own for _, own in examples]
    streams = [
        [own[place] if place < len(own) else None for own in references] for place in range(max(map(len, references)))
    ]
    rouge = RougeScorer(["rougeL"])
    return {
        "ROUGE-L": 100
        * np.mean([rouge.score_multi(*pair)["rougeL"].fmeasure for pair in zip(references, texts, strict=True)]),
        "chrF": sacrebleu.corpus_chrf(texts, streams).score,
        "BLEU": sacrebleu.corpus_bleu(texts, streams).score,
    }


def summaries(data: Path, folder: Path, prefix: str = "") -> Job:
    fields = {"train": data / "train.jsonl.gz", "prefix": prefix}
    return Job("seq2seq", seq2seq.MODEL, fields, partial(score_texts, prefix, seq2seq.papers(data / "test.jsonl.gz")))


def prompted_summaries(data: Path, folder: Path) -> Job:
    """The base model has learnt to follow this prefix, so it starts much higher."""
    return summaries(data, folder, seq2seq.PREFIX)


def translation(data: Path, folder: Path) -> Job:
    pairs = list(zip(xquad.questions(data, "en"), xquad.questions(data, "de"), strict=True))
    train = write(
        folder / "train.jsonl", [{"translation": {"en": en.text, "de": de.text}} for en, de in pairs if not en.is_test]
    )
    test = [(en.text, [de.text]) for en, de in pairs if en.is_test]
    fields = {"train": train, "source_language": "en", "target_language": "de"}
    return Job("seq2seq", seq2seq.MODEL, fields, partial(score_texts, "translate English to German: ", test))


def score_speech(test: list[speech.Recording], name: str) -> dict[str, float]:
    """The base writes 7 as often as seven, and is also scored with its numerals spelt out."""
    import jiwer
    from transformers import pipeline

    options = (
        {} if Path(name).is_dir() else {"language": "en", "task": "transcribe", "num_beams": 1, "max_new_tokens": 32}
    )
    transcribe = pipeline("automatic-speech-recognition", name, batch_size=8, generate_kwargs=options)
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip()])
    texts = [plain(found["text"]) for found in transcribe([speech.samples_of(one) for one in test])]
    spelt = jiwer.SubstituteWords({str(digit): word for digit, word in enumerate(speech.WORDS)})(texts)
    right = [one.text for one in test]
    return {"WER": 100 * jiwer.wer(right, texts), "WER with numerals spelt": 100 * jiwer.wer(right, spelt)}


def spoken(data: Path, folder: Path, is_test: Callable[[speech.Recording], bool]) -> Job:
    recordings = speech.recordings(data, folder)
    train = speech.write(folder / "train.csv", [one for one in recordings if not is_test(one) and one.take >= 5])
    return Job(
        "speech-recognition", speech.MODEL, {"train": train}, partial(score_speech, [*filter(is_test, recordings)])
    )


def digits(data: Path, folder: Path) -> Job:
    return spoken(data, folder, lambda one: one.take < 5)


def new_speaker(data: Path, folder: Path) -> Job:
    return spoken(data, folder, lambda one: one.speaker == "george")


def first_search(queries: list[str], passages: list[str], count: int) -> np.ndarray:
    """The places of each query's nearest passages by TF-IDF, other than its own text."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neighbors import NearestNeighbors

    vectorizer = TfidfVectorizer(sublinear_tf=True).fit(passages)
    index = NearestNeighbors(metric="cosine").fit(vectorizer.transform(passages))
    found = index.kneighbors(vectorizer.transform(queries), count + 5, return_distance=False)
    return np.array(
        [[one for one in own if passages[one] != query][:count] for query, own in zip(queries, found, strict=True)]
    )


def score_ranking(
    queries: list[str], passages: list[str], found: np.ndarray, right: np.ndarray, name: str
) -> dict[str, float]:
    """A query whose candidates have no right passage scores 0."""
    from sentence_transformers import CrossEncoder
    from sklearn.metrics import ndcg_score

    pairs = [(query, passages[one]) for query, own in zip(queries, found, strict=True) for one in own]
    scores = CrossEncoder(name).predict(pairs, batch_size=16).reshape(found.shape)
    first_is_right = right[np.arange(len(right)), scores.argmax(1)]
    return {"nDCG@10": 100 * ndcg_score(right, scores, k=10), "right at rank 1": 100 * first_is_right.mean()}


def passages(data: Path, folder: Path) -> Job:
    questions = xquad.questions(data, "en")
    train = write(
        folder / "train.jsonl", [{"query": one.text, "passage": one.passage} for one in questions if not one.is_test]
    )
    texts = list(dict.fromkeys(one.passage for one in questions))
    test = [one for one in questions if one.is_test]
    found = first_search([one.text for one in test], texts, CANDIDATES)
    right = found == np.array([[texts.index(one.passage)] for one in test])
    return Job(
        "reranker",
        reranker.MODEL,
        {"train": train},
        partial(score_ranking, [one.text for one in test], texts, found, right),
    )


def ranked_messages(data: Path) -> list[dict[str, Any]]:
    """Each training message lists its ten nearest, with their labels."""
    known, intents = quality.messages(data / "train.csv")
    return [
        {
            "query": query,
            "passages": [known[one] for one in own],
            "labels": (intents[own] == intent).astype(int).tolist(),
        }
        for query, intent, own in zip(known, intents, first_search(known, known, 10), strict=True)
    ]


def messages(data: Path, folder: Path) -> Job:
    """Every third test message is scored."""
    (known, intents), (asked, true) = quality.messages(data / "train.csv"), quality.messages(data / "test.csv")
    found = first_search(asked[::3], known, CANDIDATES)
    score = partial(score_ranking, asked[::3], known, found, intents[found] == true[::3, None])
    return Job("reranker", reranker.MODEL, {"train": write(folder / "train.jsonl", ranked_messages(data))}, score)


def main() -> None:
    jobs = {
        job.__name__: job
        for job in (summaries, prompted_summaries, translation, digits, new_speaker, passages, messages)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--data", type=Path, required=True, help="the folder with the publisher's files")
    parser.add_argument("--keep", type=Path, help="a folder to leave the run and its files in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = args.keep or Path(name)
        folder.mkdir(parents=True, exist_ok=True)
        job = jobs[args.job](args.data, folder)
        flags = [f"--output-dir={folder / 'run'}", "--time-budget=10m", f"--recipe.model={job.base}"]
        flags += [f"--recipe.{field}={value}" for field, value in job.fields.items()]
        start = time.monotonic()
        subprocess.run([sys.executable, "-m", "acctrain", "train", job.recipe, *flags], check=True)
        print(f"The command took {time.monotonic() - start:.0f} s.")
        for title, model in (("Base", job.base), ("Export", str(folder / "run/model"))):
            print(title, {metric: round(float(value), 2) for metric, value in job.score(model).items()}, flush=True)


if __name__ == "__main__":
    main()
