"""The strategies for running in parallel, and the process group. Nothing outside asks which strategy is in use."""
