"""What the benchmarks share: timing, the results table, workloads and child processes."""
