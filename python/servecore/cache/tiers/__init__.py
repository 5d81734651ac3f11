"""Slower stores behind the in-memory cache, and what they have in common."""
