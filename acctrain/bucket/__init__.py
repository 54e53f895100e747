"""This package keeps a run in an object store, by uploading a local working copy. It never imports torch."""
