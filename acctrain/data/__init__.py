"""From datasets to micro-batches: the order of examples, cutting, streams and prefetching."""
