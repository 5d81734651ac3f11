"""Benchmarks of RPC, the parameter server and federated learning."""
