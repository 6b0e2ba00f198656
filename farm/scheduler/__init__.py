"""Batches: finding what each lacks in the cache, and queueing the jobs that make it."""
