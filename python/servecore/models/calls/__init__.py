"""Calls from one model to another, which Triton names business logic scripting (BLS)."""
