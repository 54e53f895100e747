"""Loading, updating and evaluating: the work that the trainer schedules."""
