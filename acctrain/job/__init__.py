"""One job of a run, from start to end: opening it, the actions that the scheduler calls for, and closing it."""
