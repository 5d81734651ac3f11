"""What the coordinator runs: rounds, the registry of clients, and checkpoints."""
