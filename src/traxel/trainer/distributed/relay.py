"""Small messages between hosts, by way of the chief, since even the smallest collective takes milliseconds."""

import contextlib
import secrets
import socket
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

_SECONDS_TO_CONNECT = 5
_TOKEN_BYTES = 16


class Relay:
    """The chief has a connection to each other host, in their order, and each of those has one to the chief."""

    def __init__(self, connections: Sequence[Connection], is_chief: bool) -> None:
        self._connections, self._is_chief = connections, is_chief

    def gather(self, data: bytes) -> list[bytes]:
        """Returns every host's, the chief's first."""
        try:
            if not self._is_chief:
                self._connections[0].send_bytes(data)
                return list(self._connections[0].recv())
            everyones = [data, *(connection.recv_bytes() for connection in self._connections)]
            for connection in self._connections:
                connection.send(everyones)
        except (EOFError, OSError) as error:
            raise ConnectionError("Connection closed by another host") from error
        return everyones


def open_relay(index: int, listen_on: str, chief_name: str, gather: Callable[[Any], list[Any]]) -> Relay | None:
    """Every host calls it. Returns None to all if one cannot reach the chief, as when a firewall opens just one port.

    The chief takes only connections that begin with a host's token, and those have gone round by `gather`.
    """
    with contextlib.ExitStack() as cleanup:
        server = None
        if index == 0:
            family, *_, place = socket.getaddrinfo(listen_on, 0, type=socket.SOCK_STREAM)[0]
            server = cleanup.enter_context(socket.create_server(place, family=family, backlog=socket.SOMAXCONN))
        own = server and server.getsockname()[1], secrets.token_bytes(_TOKEN_BYTES)
        ports, tokens = zip(*gather(own), strict=True)
        sockets, has_failed = [], False
        if server is None:
            try:
                sockets = [cleanup.enter_context(socket.create_connection((chief_name, ports[0]), _SECONDS_TO_CONNECT))]
                sockets[0].sendall(tokens[index])
            except OSError:
                has_failed = True
        if not any(gather(has_failed)) and server:
            sockets = [cleanup.enter_context(each) for each in _accept(server, tokens[1:])]
            has_failed = not sockets
        if any(gather(has_failed)):
            return None
        for each in sockets:
            each.setblocking(True)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return Relay([Connection(each.detach()) for each in sockets], server is not None)


def _accept(server: socket.socket, tokens: Sequence[bytes]) -> list[socket.socket]:
    """Returns a socket for each token, or none at all."""
    by_token: dict[bytes, socket.socket] = {}
    server.settimeout(_SECONDS_TO_CONNECT)
    with contextlib.suppress(TimeoutError):
        while len(by_token) < len(tokens):
            caller, _ = server.accept()
            with caller, contextlib.suppress(OSError):
                caller.settimeout(_SECONDS_TO_CONNECT)
                if (token := caller.recv(_TOKEN_BYTES, socket.MSG_WAITALL)) in tokens:
                    by_token[token] = caller.dup()
    return [by_token[token] for token in tokens] if len(by_token) == len(tokens) else []
