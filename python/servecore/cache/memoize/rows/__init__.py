"""Caches each row of a batch separately."""
