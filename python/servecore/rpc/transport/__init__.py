"""What clients and servers share: the wire format, reliable delivery, sockets and keys."""
