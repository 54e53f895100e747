"""This package holds forward passes that compute only what a loss needs."""
