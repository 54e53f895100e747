"""One update, in `step.py`, and what it acts on: the optimizers, the schedule, the average. Evaluation is here too."""
