"""Single flight: callers that miss the same key at the same time share one computation.

`rules.py` says who computes and who waits, and `steps.py` runs those rules in a thread or a task.
`flight.py` coordinates the callers in one process, and `claims.py` the processes on one host.
`compute.py` is the entry point for a single key. A cache hit never reaches this package.
"""
