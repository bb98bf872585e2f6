"""A model hub of the tests' own, for the real client."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from urllib.parse import unquote, urlsplit

NAME = "some/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, host, port):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.failures = []
        """The statuses with which the next requests are answered."""

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer's would look the address up in DNS.
        self.server_port = self.server_address[1]

    def push(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[ref] = files, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if hub.failures:
            return self.reply(hub.failures.pop(0))
        _, known, rest = unquote(urlsplit(self.path).path).partition(f"/{NAME}")
        if not known:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        _, kind, revision, *path = (rest or "/revision/main").split("/")
        if (commit := hub.refs.get(revision, revision)) not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        oids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "resolve":
            return self.reply(200, {"X-Repo-Commit": commit, "ETag": oids[path[0]]}, files[path[0]])
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": oids[name]} for name in files]
        about = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, body=json.dumps(tree if kind == "tree" else about).encode())

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub(host="127.0.0.1", port=0):
    with Hub(host, port) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
