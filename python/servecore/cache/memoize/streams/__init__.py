"""`memoize` on generators and async generators.

Each call has a `Reader`, which replays a stored entry or reads a `Stream`. A stream is one run of
the generator. Its `Buffer` holds the items for all its readers, and `producers.py` runs the
generator for whichever of them wants the next item. `call.py` has what a call does to the cache.
"""
