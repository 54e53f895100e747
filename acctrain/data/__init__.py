"""This package turns datasets into micro-batches: it orders, cuts, streams and prefetches the examples."""
