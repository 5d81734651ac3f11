"""Benchmarks of `sc.Cache`: hits, eviction, memory, and the shared and remote tiers."""
