"""The web, moto's S3, and GCS's and the Hub's APIs, on loopback. They log what they send, and
fail on request."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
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
        content = self.rfile.read(int(headers.get("Content-Length", 0)))
        server.targets.append(self.path)
        if refusal := server.refuse(Sent(self.command, path, start, 0)):
            reply = refusal if isinstance(refusal, Response) else Response(b"", refusal)
        else:
            with server.lock if content else contextlib.nullcontext():
                client = Client(server.app)
                reply = client.open(self.path, method=self.command, headers=headers, data=content)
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

    do_GET = do_HEAD = do_PUT = do_POST = answer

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
        self.log, self.targets, self.lock = [], [], threading.Lock()
        self.ranges, self.latency, self.drop_after = True, 0, 2**62
        self.conditions, self.hidden_header = True, None
        self.refuse = lambda request: None  # or the status or Response to answer with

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


class _Store(Server):
    """Objects in memory, by bucket or repository and then key."""

    def __init__(self):
        self.objects = {}
        super().__init__(Request.application(self._serve))

    def publish(self, folder):
        name = f"set{len({key.partition('/')[0] for key in self.objects})}"
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.objects[f"{name}/{path.relative_to(folder)}"] = path.read_bytes()
        return f"{self.prefix}{name}/"

    def replace(self, url, content):
        self.objects[url.removeprefix(self.prefix)] = content

    def _hash(self, name):
        return hashlib.sha1(self.objects[name]).hexdigest()

    def _content(self, name, request):
        stream = io.BytesIO(self.objects[name])
        return send_file(stream, request.environ, "application/octet-stream", etag=self._hash(name))

    def _below(self, prefix, deep=False):
        """The objects and the folders that start so."""
        rests = [name.removeprefix(prefix) for name in self.objects if name.startswith(prefix)]
        folders = {prefix + rest.partition("/")[0] for rest in rests if "/" in rest and not deep}
        return [prefix + rest for rest in rests if deep or "/" not in rest], sorted(folders)


def _json(value, status=200):
    return Response(json.dumps(value), status, mimetype="application/json")


class GCS(_Store):
    prefix = "gs://"

    @property
    def options(self):
        return {"token": "anon", "project": "dummy", "endpoint_url": self.address}

    def _serve(self, request):
        bucket, _, key = request.path.partition("/b/")[2].partition("/o")
        if not key:
            prefix = f"{bucket}/{request.args.get('prefix', '')}"
            names, folders = self._below(prefix, deep=not request.args.get("delimiter"))
            prefixes = [folder.partition("/")[2] + "/" for folder in folders]
            return _json({"items": [*map(self._entry, names)], "prefixes": prefixes})
        if (name := bucket + key) not in self.objects:
            return _json({"error": {"code": 404, "message": "no such object"}}, 404)
        return self._content(name, request) if "alt" in request.args else _json(self._entry(name))

    def _entry(self, name):
        bucket, _, key = name.partition("/")
        size, generation = str(len(self.objects[name])), str(int(self._hash(name)[:12], 16))
        return {"name": key, "bucket": bucket, "size": size, "generation": generation}


class Hub(_Store):
    prefix = "hf://datasets/owner/"

    @property
    def options(self):
        return {"endpoint": self.address, "token": SECRET}

    def _serve(self, request):
        if request.path.startswith("/cdn/"):
            return self._content(request.path.removeprefix("/cdn/"), request)
        if request.headers.get("Authorization") != f"Bearer {SECRET}":
            return Response(status=401)
        repo, _, rest = request.path.partition("/owner/")[2].partition("/")
        kind, _, key = rest.partition("/main")
        name = repo + key
        if kind == "resolve" and name in self.objects:
            headers = {"Location": f"/cdn/{quote(name)}", "X-Linked-Etag": f'"{self._hash(name)}"'}
            return Response(status=302, headers=headers)
        if not kind:
            return _json({"id": f"owner/{repo}"})
        names, folders = self._below(name.rstrip("/") + "/")
        rows = [{"type": "directory", "path": one, "oid": "0"} for one in folders]
        for one in names:
            rows += [
                {
                    "type": "file",
                    "path": one,
                    "size": len(self.objects[one]),
                    "oid": self._hash(one),
                }
            ]
        if kind == "paths-info":
            return _json([])
        if kind != "tree" or not rows:
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        return _json([row | {"path": row["path"].partition("/")[2]} for row in rows])
