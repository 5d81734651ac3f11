"""Benchmarks of `sc.Cache`: hits, eviction, memory, and the shared, disk and remote tiers."""
