"""This package holds the parallel strategies and the process group. Nothing outside asks which strategy is in use."""
