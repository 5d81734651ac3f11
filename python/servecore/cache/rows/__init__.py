"""Caches each row of a batch alone."""
