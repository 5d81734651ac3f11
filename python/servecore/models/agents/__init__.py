"""Repository agents: code that runs around a model's load and unload."""
