"""A job from start to end: opening a run, the things that the loop does with it, and closing it."""
