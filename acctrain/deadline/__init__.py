"""Being gone in time: the clock, costs, signals, and what to do next. Nothing here knows of models."""
