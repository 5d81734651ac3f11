"""`Cache.wrap`: a proxy for a model, and one adapter for each library. None imports its library."""
