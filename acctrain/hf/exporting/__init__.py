"""This package writes a trained model in the form that transformers loads."""
