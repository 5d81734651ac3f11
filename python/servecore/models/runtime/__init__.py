"""A request's path through the cache to a model instance."""
