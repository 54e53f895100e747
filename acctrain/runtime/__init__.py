"""The job around a run: its launcher, processes, cores, signals and failures."""
