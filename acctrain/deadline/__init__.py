"""This package ends a job in time: it has the clock, the costs, signals and the next action. It knows no models."""
