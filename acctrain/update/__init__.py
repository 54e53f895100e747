"""One update, in `step.py`, and what it acts on: the optimizer, the schedule, the moving average. Also evaluation."""
