"""Serves a folder on loopback, with ranges and a delay. It prints its address, and ends with its
input. The kernel sends the bytes, so it takes little of the cores from a reader."""

import contextlib
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self) -> None:
        time.sleep(float(sys.argv[2]))
        with open(os.path.join(sys.argv[1], os.path.basename(self.path)), "rb") as file:
            status = os.fstat(file.fileno())
            span = self.headers.get("Range", f"bytes=0-{status.st_size - 1}")
            start, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_response_only(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(last + 1 - start))
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.end_headers()
            if self.command == "GET":
                with contextlib.suppress(ConnectionError):
                    self.connection.sendfile(file, start, last + 1 - start)

    do_GET = do_HEAD = answer


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *details: object) -> None:
        """A reader may hang up at any moment."""


if __name__ == "__main__":
    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
