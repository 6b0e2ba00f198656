"""The verify job: running an artifact against the NumPy reference."""
