"""A web server on loopback that delays each answer, and takes as little of the loader's processors as it can.

python slow_server.py FOLDER DELAY_SECONDS prints its URL, and serves until its standard input closes.
"""

import os
import re
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cache

_REQUEST = re.compile(rb"GET /([\w.-]+) (?:.*range: bytes=(\d+)-(\d+))?", re.DOTALL | re.IGNORECASE)
_HEAD = b"HTTP/1.1 %d \r\nContent-Length: %d\r\nContent-Range: bytes %d-%d/%d\r\n\r\n"


@cache
def _opened(name: bytes) -> tuple[int, int]:
    descriptor = os.open(name, os.O_RDONLY)
    return descriptor, os.fstat(descriptor).st_size


def _answer(connection: socket.socket, delay: float) -> None:
    with connection, suppress(ConnectionError):
        while request := _REQUEST.match(connection.recv(4096)):
            time.sleep(delay)
            (descriptor, size), is_part = _opened(request[1]), bool(request[2])
            start, stop = (int(request[2]), min(int(request[3]) + 1, size)) if is_part else (0, size)
            connection.sendall(_HEAD % (206 if is_part else 200, stop - start, start, stop - 1, size), socket.MSG_MORE)
            while start < stop:
                start += os.sendfile(connection.fileno(), descriptor, start, stop - start)


def _accept(listener: socket.socket, delay: float) -> None:
    while True:
        threading.Thread(target=_answer, args=(listener.accept()[0], delay), daemon=True).start()


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    server = socket.create_server(("127.0.0.1", 0), backlog=1024)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")  # BBR sets a timer for each packet.
    threading.Thread(target=_accept, args=(server, float(sys.argv[2])), daemon=True).start()
    print(f"http://127.0.0.1:{server.getsockname()[1]}", flush=True)
    sys.stdin.read()
