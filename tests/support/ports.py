"""Loopback ports for the tests' own servers. Nothing here connects to a port."""

import socket


def reserve_port(port=0):
    """Return a socket that is bound to `port` and not listening, so that connections to it are refused."""
    reservation = socket.socket()
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", port))
    except OSError:
        reservation.close()
        raise
    return reservation


def is_port_listening(port):
    """Return whether a server listens on `port`. The server must set SO_REUSEADDR, or this check can block its bind."""
    try:
        reserve_port(port).close()
    except OSError:
        return True
    return False
