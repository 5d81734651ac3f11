"""What a federated client runs."""
