"""Maintenance of the cache: garbage collection, audits, exports and warming."""
