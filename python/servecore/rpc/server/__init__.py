"""The RPC server."""
