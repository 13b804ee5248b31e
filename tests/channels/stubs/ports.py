"""Loopback ports for the servers that tests run as child processes."""

import socket
from contextlib import ExitStack

import psutil

from tests.support.waiting import wait_until


def find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until_listening(process, *ports):
    """Wait until `process` itself listens on `ports`. A test connection could reach another process instead."""

    def is_listening():
        assert process.poll() is None, f"{process.args[0]} exited with status {process.returncode}"
        connections = psutil.Process(process.pid).net_connections("tcp")
        return set(ports) <= {connection.laddr.port for connection in connections if connection.status == "LISTEN"}

    wait_until(is_listening)
