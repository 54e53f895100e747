"""A classifier's evaluation, as macro F1 and the tables of the report."""

from collections import Counter
from typing import Any

import numpy as np

from acctrain.recipes.text.splits import Split

_ROWS_SHOWN = 20


def summarize_classes(
    examples: Split, predicted: np.ndarray, confidence: np.ndarray, names: list[str]
) -> dict[str, Any]:
    """As in scikit-learn, the macro average is over the classes that occur or are predicted."""
    true = examples.labels
    support, chosen, hits = (
        np.bincount(ids, minlength=len(names)) for ids in (true, predicted, true[true == predicted])
    )
    present = np.flatnonzero(support + chosen)
    f1 = 2 * hits / np.maximum(support + chosen, 1)
    wrong = np.flatnonzero(true != predicted)
    confusions = Counter(zip(true[wrong], predicted[wrong], strict=True))
    return {
        "macro_f1": float(f1[present].mean()),
        "Scores by class": [
            {
                "label": names[label],
                "examples": int(support[label]),
                "precision": float(hits[label] / max(chosen[label], 1)),
                "recall": float(hits[label] / max(support[label], 1)),
                "f1": float(f1[label]),
            }
            for label in sorted(present, key=lambda label: f1[label])
        ],
        "Commonest confusions": [
            {"label": names[label], "predicted": names[guess], "examples": count}
            for (label, guess), count in confusions.most_common(_ROWS_SHOWN)
        ],
        "Most confident mistakes": [
            {
                "text": examples.tokens.text(examples.rows[index]),
                "label": names[true[index]],
                "predicted": names[predicted[index]],
                "confidence": float(confidence[index]),
            }
            for index in wrong[np.argsort(-confidence[wrong], kind="stable")][:_ROWS_SHOWN]
        ],
    }
