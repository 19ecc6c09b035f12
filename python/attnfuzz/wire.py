"""The worker's end of the socket. `src/backend/wire.rs` describes the messages."""

from __future__ import annotations

import json
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb", buffering=1 << 15)
        self._sending = threading.Lock()

    def send(self, message: Any, buffers: Sequence[bytes | bytearray] = ()) -> None:
        parts = [json.dumps(message).encode(), *buffers]
        lengths = struct.pack(f"<{len(parts) + 1}Q", len(parts), *map(len, parts))
        with self._sending:
            self._connection.sendall(b"".join([lengths, *parts]))

    def receive(self) -> tuple[Any, list[bytes]] | None:
        """The next message and its buffers, or None once the command has hung up."""
        read = self._reader.read
        count = int.from_bytes(read(8), "little")
        if count == 0:
            return None
        message, *buffers = map(read, struct.unpack(f"<{count}Q", read(8 * count)))
        return json.loads(message.decode()), buffers
