"""A queue that merges its callers' work into batches. It knows neither the cache nor a model.

A caller submits a `Job` (`job.py`). `waiting.py` says which of the waiting items run next, and
`queue.py` who runs them. `batch.py` finds the caller whose items made a batch fail.
"""
