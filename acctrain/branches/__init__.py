"""This package computes independent modules in parallel in forked workers, and joins autograd across the processes."""

from acctrain.branches.module import ParallelBranches

__all__ = ["ParallelBranches"]
