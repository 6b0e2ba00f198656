"""Batches, their jobs, and the processes that take them."""
