"""This package loads image classification models, and prepares them for training."""
