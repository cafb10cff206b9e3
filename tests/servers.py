"""A web server and moto's S3 on loopback. Both log what they send, and fail on request."""

import contextlib
import functools
import itertools
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from werkzeug.test import Client
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

SECRET = "dummy-secret"


class Sent(NamedTuple):
    method: str
    path: str
    start: int
    size: int


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # connections stay open, as a forked child would find them
    disable_nagle_algorithm = True

    def answer(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        headers = dict(self.headers)
        if not server.ranges:
            headers.pop("Range", None)
        if not server.conditions:
            headers.pop("If-Match", None)
        start = int(headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        time.sleep(server.latency)
        if status := server.refuse(Sent(self.command, path, start, 0)):
            reply = Response(b"", status)
        else:
            reply = Client(server.app).open(self.path, method=self.command, headers=headers)
        body = reply.get_data()
        reply.close()
        if "Range" in headers and len(body) > server.drop_after:
            body, self.close_connection = body[: server.drop_after], True
        if server.hidden_header:
            reply.headers.pop(server.hidden_header, None)
        server.log.append(Sent(self.command, path, start, len(body)))
        self.send_response_only(reply.status_code)
        for name, value in {"Content-Length": len(body), **dict(reply.headers)}.items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *details):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, app):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.app, self.address = app, f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.log = []
        self.ranges, self.latency, self.drop_after = True, 0, 2**62
        self.conditions, self.hidden_header = True, None
        self.refuse = lambda request: None  # or the status to answer with

    def fetched(self, suffix=""):
        return sum(sent.size for sent in self.log if sent.path.endswith(suffix))

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class Web(Server):
    """Serves the folders that are published, with index pages."""

    def __init__(self):
        self._folders = {}
        self.options = {"headers": {"X-Token": SECRET}}
        super().__init__(Request.application(self._serve))

    def publish(self, folder):
        name = f"set{len(self._folders)}"
        self._folders[name] = Path(folder)
        return f"{self.address}/{name}/"

    def replace(self, url, content):
        name, _, rest = url.removeprefix(self.address + "/").partition("/")
        path = self._folders[name] / rest
        later = path.stat().st_mtime + 2  # dates count whole seconds
        path.write_bytes(content)
        os.utime(path, (later, later))

    def _serve(self, request):
        if SECRET not in (request.headers.get("X-Token"), request.args.get("token")):
            return Response(status=403)
        name, _, rest = request.path[1:].partition("/")
        path = self._folders[name] / rest
        if path.is_dir():
            links = [quote(one.name) + "/" * one.is_dir() for one in path.iterdir()]
            page = "".join(f'<a href="{link}">.</a>' for link in ["../", "?C=N;O=D", *links])
            return Response(page, mimetype="text/html")
        if not path.exists():
            return Response(status=404)
        return send_file(path, request.environ, mimetype="application/octet-stream")


class S3(Server):
    _buckets = itertools.count(1)  # moto has one store for all of a process's servers

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app

        super().__init__(create_backend_app("s3"))
        self.options = {
            "key": "dummy",
            "secret": SECRET,
            "endpoint_url": self.address,
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"retries": {"total_max_attempts": 1}},
        }

    def publish(self, folder):
        bucket = f"set{next(self._buckets)}"
        put = functools.partial(Client(self.app).put, base_url=self.address)
        assert put(f"/{bucket}").status_code == 200
        for path in Path(folder).rglob("*"):
            key = quote(str(path.relative_to(folder))) + "/" * path.is_dir()
            content = b"" if path.is_dir() else path.read_bytes()
            assert put(f"/{bucket}/{key}", data=content).status_code == 200
        return f"s3://{bucket}/"

    def replace(self, url, content):
        signed = {"Authorization": "dummy"}  # moto lets nobody overwrite anonymously
        put = functools.partial(Client(self.app).put, base_url=self.address, headers=signed)
        assert put(url.removeprefix("s3:/"), data=content).status_code == 200
