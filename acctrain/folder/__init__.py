"""This package reads and writes the files of a run folder. Nothing here imports torch."""
