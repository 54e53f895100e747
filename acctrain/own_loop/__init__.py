"""This package offers the deadline alone, for a training loop that the user writes."""
