"""Independent modules computed side by side in forked workers, with autograd joined up across the processes."""

from acctrain.branches.module import ParallelBranches

__all__ = ["ParallelBranches"]
