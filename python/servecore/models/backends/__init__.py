"""What runs a model's files."""
