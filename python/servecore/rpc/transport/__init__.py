"""What clients and servers share: frames, channels, sockets and keys."""
