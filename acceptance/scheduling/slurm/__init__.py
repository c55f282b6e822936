"""Runs launches in allocations of a Slurm cluster. Slurm does the queueing and the leasing."""
