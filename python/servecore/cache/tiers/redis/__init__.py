"""Redis or Valkey behind a cache."""
