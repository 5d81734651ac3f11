"""Benchmarks of the model repository and the HTTP server, compared with Triton."""
