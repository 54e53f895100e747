"""Reference scores: what the weights that a run started from make of each example.

They stand in for a second model, in a loss that compares the model with its starting point. Only a recipe that defines
`reference_scores` has any of this. `component.py` holds the scores, `passes.py` computes them with the weights from
`starting_weights.py`, and `scoring.py` says when a job does so.
"""
