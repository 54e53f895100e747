"""Score generated texts with the libraries that their fields report: sacrebleu, rouge-score and jiwer."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from acctrain.errors import require
from acctrain.estimates import Estimate

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"  # Thai, Lao, Burmese, Khmer, Japanese and Chinese
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?![{_UNSPACED}])[^\W_]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff])+")


class Scored(NamedTuple):
    """These are the metrics of some generated texts, and how bad each text is."""

    metrics: dict[str, float]
    badness: np.ndarray
    """This is 0 for a text that is right."""


class TextScorer:
    """A text scorer compares translations or summaries with each example's right ones."""

    def __init__(self, references: Sequence[Sequence[str]]) -> None:
        sacrebleu = require("sacrebleu", "seq2seq")
        rouge = require("rouge_score.rouge_scorer", "seq2seq", "rouge-score")
        self.references = references
        letters = _letters([own[0] for own in references])
        # ROUGE's own tokenizer drops every letter but those from a to z.
        is_latin = 2 * sum(map(str.isascii, letters)) >= len(letters)
        words = None if is_latin else SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
        self._rouge = rouge.RougeScorer(["rougeL"], tokenizer=words or rouge.tokenizers.DefaultTokenizer())
        self._bleu = sacrebleu.BLEU(tokenize="char" if _is_unspaced(letters) else "13a", force=True)
        self._chrf = sacrebleu.CHRF()

    def __call__(self, texts: Sequence[str]) -> Scored:
        """Return `chrf` and `bleu` from 0 to 100, and `rouge_l` from 0 to 1, each as its library gives it."""
        pairs = list(zip(texts, self.references, strict=True))
        streams = list(zip_longest(*self.references))

        metrics = _of_corpus("chrf", self._chrf, texts, streams) | _of_corpus("bleu", self._bleu, texts, streams)
        rouge_l = [self._rouge.score_multi(own, text)["rougeL"].fmeasure for text, own in pairs]
        metrics["rouge_l"] = Estimate.mean(np.array(rouge_l, float), highest=1)
        badness = [0 if text in own else 100 - self._chrf.sentence_score(text, own).score for text, own in pairs]
        return Scored(metrics, np.array(badness))


class TranscriptScorer:
    """A transcript scorer counts the wrong words and characters, whatever their case and punctuation."""

    def __init__(self, references: Sequence[str]) -> None:
        self._jiwer = jiwer = require("jiwer", "speech")
        self._normalize = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
        self.references = references
        self.main_metric = "cer" if _is_unspaced(_letters(references)) else "wer"
        """A script without spaces has no words to count."""

    def __call__(self, texts: Sequence[str]) -> Scored:
        """Return the error rates `wer` and `cer`. A text's badness is its number of errors."""
        pairs = [
            [" ".join(self._normalize(text).split()) for text in pair]
            for pair in zip(self.references, texts, strict=True)
        ]
        metrics = {}
        errors = {}
        for name, align in (("wer", self._jiwer.process_words), ("cer", self._jiwer.process_characters)):
            alignments = [align(*pair) for pair in pairs]
            errors[name] = np.array([one.substitutions + one.deletions + one.insertions for one in alignments])
            lengths = np.array([one.substitutions + one.deletions + one.hits for one in alignments])
            # Words that are written for a transcript without any count too, as they do in jiwer's own total.
            metrics[name] = Estimate.mean(errors[name], lengths if lengths.all() else np.maximum(lengths, 1e-9))
        return Scored(metrics, errors[self.main_metric])


def _of_corpus(name: str, metric: Any, texts: Sequence[str], references: Sequence[Any]) -> dict[str, float]:
    """Return a metric's `corpus_score`, in the two steps that it takes, so that the texts can be resampled between.

    sacrebleu's own bootstrap fails where a resample scores 0.
    """
    counts = np.array(metric._extract_corpus_statistics(texts, references))

    def scores(draws: np.ndarray) -> dict[str, float]:
        return {name: metric._compute_score_from_stats((draws @ counts).tolist()).score}

    return Estimate.bootstrap(scores, len(counts), (0, 100))


def _letters(texts: Sequence[str]) -> str:
    return "".join(filter(str.isalpha, "".join(text[:200] for text in texts[:1000])))


def _is_unspaced(letters: str) -> bool:
    return 2 * len(re.findall(f"[{_UNSPACED}]", letters)) > len(letters)
