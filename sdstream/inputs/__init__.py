"""Reading and checking rows, batches and frames. Nothing here needs numba."""
