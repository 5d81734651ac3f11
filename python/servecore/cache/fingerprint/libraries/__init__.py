"""Readers for the objects whose state is not in plain attributes. None imports its library."""
