"""Models in folders: loading, polling and publishing."""
