"""Messages over a socket, between processes that this package started."""

import socket
import struct


class Channel:
    """Raises EOFError once the other end has gone, and TimeoutError if it stays silent for too long."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, data: bytes) -> None:
        try:
            self.socket.settimeout(None)
            self.socket.sendall(struct.pack("Q", len(data)))
            self.socket.sendall(data)
        except OSError:
            raise EOFError from None

    def receive(self, timeout_s: float | None = None) -> bytearray:
        (size,) = struct.unpack("Q", self._read(8, timeout_s))
        return self._read(size, timeout_s)

    def _read(self, size: int, timeout_s: float | None) -> bytearray:
        """Reads into one buffer, since a message can hold gigabytes of a kernel's arguments."""
        data, done = bytearray(size), 0
        self.socket.settimeout(timeout_s)
        while done < size:
            try:
                count = self.socket.recv_into(memoryview(data)[done:])
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            done += count
        return data
