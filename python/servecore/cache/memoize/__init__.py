"""The `memoize` and `memoize_rows` decorators."""
