"""Backends, which load and run a model's files, and the code that they share."""
