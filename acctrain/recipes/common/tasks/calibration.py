"""Calibrate a classifier's confidence on held-out rows, and say what a threshold on it would give.

The calibration is Platt's scaling of the top label's log-odds. It keeps the order of confidences, so each threshold has
a counterpart on the model's own score, for programs that run the export themselves.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, logit

_CALIBRATION = "Calibration"
_COVERAGE = "Coverage and accuracy"
_FEWEST_ROWS = 50
_THRESHOLDS = (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
_NEVER_CERTAIN = 1e-6


def coverage_tables(confidence: np.ndarray, is_right: np.ndarray) -> dict[str, list[dict[str, Any]]]:
    """Return the calibration, and for each threshold the share of rows that reach it and the accuracy on those.

    With too few rows, or a confidence that says nothing, the thresholds are on the model's own score alone.
    """
    odds = logit(confidence.astype(np.float64).clip(_NEVER_CERTAIN, 1 - _NEVER_CERTAIN))
    fitted = _fit(odds, is_right)
    slope, intercept = fitted or (1.0, 0.0)
    rows = []
    for threshold in _THRESHOLDS:
        own = (logit(threshold) - intercept) / slope
        if (reached := odds >= own).any():
            row = {"calibrated confidence from": threshold} if fitted else {}
            row["confidence from"] = float(expit(own))
            rows.append(row | {"coverage": float(reached.mean()), "accuracy": float(is_right[reached].mean())})
    calibration = [{"slope": slope, "intercept": intercept, "examples": len(odds)}] if fitted else []
    return {_COVERAGE: rows, _CALIBRATION: calibration}


def calibration_facts(tables: Mapping[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Return what an export notes of an evaluation's tables, for `predict` and for other programs."""
    if not tables.get(_CALIBRATION):
        return {}
    return {"calibration": tables[_CALIBRATION][0], "coverage": tables[_COVERAGE]}


def _fit(odds: np.ndarray, is_right: np.ndarray) -> tuple[float, float] | None:
    """Return the slope and the intercept that take the model's log-odds to those of being right."""
    right = int(is_right.sum())
    wrong = len(odds) - right
    if len(odds) < _FEWEST_ROWS or not (right and wrong and np.isfinite(odds).all()) or odds.std() < 1e-3:
        return None
    # Platt's targets stop short of 0 and 1, so that a few rows cannot prove certainty.
    targets = np.where(is_right, (right + 1) / (right + 2), 1 / (wrong + 2))
    features = np.stack([odds, np.ones_like(odds)], 1)

    def loss(line: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = features @ line
        value = -(targets * log_expit(scaled) + (1 - targets) * log_expit(-scaled)).mean()
        return value, features.T @ (expit(scaled) - targets) / len(odds)

    slope, intercept = minimize(loss, np.array([1.0, 0.0]), jac=True).x
    return (float(slope), float(intercept)) if slope > 0 else None
