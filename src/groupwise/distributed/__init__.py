"""Several processes as one job. Rank 0 runs the loop, and the others do their share when asked."""
