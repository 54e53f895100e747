"""This package writes exports for other runtimes than transformers, and runs every kind of export."""
