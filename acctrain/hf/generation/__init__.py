"""This package generates text: tokens from a model in memory, answers from those, and scores from answers."""
