"""Digests of contents, and a cheap way to tell whether those contents have changed.

`reader.py` walks an object, and notes what it saw in a `snapshot.py`. It leaves paths to
`files.py`, functions and classes to `code.py`, and libraries' native objects to `libraries/`.
`dependencies.py` keeps the digests of one memoized function current.
"""
