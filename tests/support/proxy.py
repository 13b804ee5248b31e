"""A loopback TCP proxy in front of a test's own PostgreSQL server, which can drop or stall traffic."""

import socket
import threading
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict, make_conninfo

# The ReadyForQuery message with the status "idle", which follows a commit.
_READY_AND_IDLE = b"Z\0\0\0\x05I"
_BUFFER_BYTES = 1 << 20


class Proxy:
    """Each fault occurs once, at the next request that contains its `marker` bytes, and sets `fault_injected`."""

    def __init__(self, dsn):
        self._server_address = ("127.0.0.1", int(conninfo_to_dict(dsn)["port"]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.dsn = make_conninfo(dsn, port=self._listener.getsockname()[1], sslmode="disable", gssencmode="disable")
        self.fault_injected, self.resumed = threading.Event(), threading.Event()
        self.is_rejecting = False
        self._faults = {}
        self._sockets = [self._listener]
        # The client sockets whose response is being dropped, and the value that `is_rejecting` takes afterwards.
        self._dropping = {}

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resumed.set()
        _shutdown_sockets(*self._sockets)
        for endpoint in self._sockets:
            endpoint.close()

    def drop_response(self, marker, *, then_reject=False):
        """Let the server commit, and disconnect the client without a response. `then_reject` sets `is_rejecting`."""

        def inject_fault(client, server, data):
            self._dropping[client] = then_reject
            server.sendall(data)

        self._faults[marker] = inject_fault

    def drop_request(self, marker):
        def inject_fault(client, server, data):
            self.fault_injected.set()
            _shutdown_sockets(client, server)

        self._faults[marker] = inject_fault

    def pause_request(self, marker):
        """Forward the request up to `marker`, and the rest after `resumed` is set."""

        def inject_fault(client, server, data):
            offset = data.index(marker)
            server.sendall(data[:offset])
            self.fault_injected.set()
            self.resumed.wait()
            server.sendall(data[offset:])

        self._faults[marker] = inject_fault

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self._server_address)
                self._sockets += [client, server]
                for endpoint in (client, server):
                    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for forward in (self._forward_requests, self._forward_responses):
                    threading.Thread(target=forward, args=(client, server), daemon=True).start()

    def _forward_requests(self, client, server):
        with suppress(OSError):
            while (data := client.recv(_BUFFER_BYTES)) and not self.is_rejecting:
                marker = next((marker for marker in list(self._faults) if marker in data), None)
                if inject_fault := self._faults.pop(marker, None):
                    inject_fault(client, server, data)
                else:
                    server.sendall(data)
        _shutdown_sockets(client, server)

    def _forward_responses(self, client, server):
        with suppress(OSError):
            while data := server.recv(_BUFFER_BYTES):
                if client not in self._dropping:
                    client.sendall(data)
                elif data.endswith(_READY_AND_IDLE):
                    self.is_rejecting = self._dropping[client]
                    self.fault_injected.set()
                    break
        _shutdown_sockets(client, server)


def _shutdown_sockets(*sockets):
    for endpoint in sockets:
        with suppress(OSError):
            endpoint.shutdown(socket.SHUT_RDWR)
