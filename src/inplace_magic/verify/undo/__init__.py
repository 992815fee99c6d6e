"""This package puts back what a run changed in memory, and touches nothing else."""
