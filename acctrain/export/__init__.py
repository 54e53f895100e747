"""The model that a run is for, and its card."""
