"""The processes of `servecore serve`: workers and signals."""
