"""One cache for all the processes on a host."""
