"""The HTTP sockets. The supervisor binds them first, so that a port in use is reported at once."""

import socket

from ...protocol.errors import StartError


def bind_http(host: str, port: int, count: int) -> list[socket.socket]:
    """One socket for each front, all on one port. The kernel spreads connections over them."""
    try:
        # Bind without SO_REUSEPORT first: with it, the bind would succeed even if another server
        # had the port.
        exclusive = _bind(host, port, shared=False)
        if count == 1:
            return [exclusive]
        with exclusive:
            port = exclusive.getsockname()[1]
        return [_bind(host, port, shared=True) for _ in range(count)]
    except OSError as error:
        raise StartError(f"can't listen on {host}:{port}: {error.strerror}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind(host: str, port: int, shared: bool) -> socket.socket:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener = socket.socket(family)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
    listener.bind(address)
    return listener
