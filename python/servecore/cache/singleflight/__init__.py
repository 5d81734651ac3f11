"""Single flight: callers who miss on the same key share one computation."""
