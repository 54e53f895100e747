"""Telling people and programs how a run is going. Rank 0 alone does this."""
