"""This package exports a run's final model and writes its model card."""
