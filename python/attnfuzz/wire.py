"""The worker's end of the socket. `src/backend/wire.rs` describes the messages."""

from __future__ import annotations

import itertools
import json
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

_encode = json.JSONEncoder(check_circular=False).encode


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", buffering=1 << 15)
        self._inbox = memoryview(bytearray(1 << 23))
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def receive_socket(self) -> socket.socket:
        """For an answer that is a socket and no message."""
        [number] = socket.recv_fds(self._connection, 1, 1)[1]
        return socket.socket(fileno=number)

    def send(self, message: Any, buffers: Sequence[bytes | bytearray] = ()) -> None:
        parts = [_encode(message).encode(), *buffers]
        lengths = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
        with self._sending:
            self._connection.sendall(b"".join([lengths, *parts]))

    def receive(self) -> tuple[Any, list[memoryview]] | None:
        """The next message and its buffers, which last until the next one. None once the command has hung up."""
        read = self._reader.read
        count = int.from_bytes(read(8), "little")
        if count == 0:
            return None
        ends = list(itertools.accumulate(struct.unpack(f"<{count}Q", read(8 * count)), initial=0))
        body = self._inbox[: ends[-1]] if ends[-1] <= len(self._inbox) else memoryview(bytearray(ends[-1]))
        if self._reader.readinto(body) != len(body):
            return None
        message, *buffers = (body[start:end] for start, end in itertools.pairwise(ends))
        return json.loads(str(message, "utf-8")), buffers
