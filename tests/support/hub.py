"""A stand-in on loopback for one repository of the Hugging Face Hub, kept in a folder."""

import base64
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_COMMIT = "0" * 40
_API = re.compile(r"/api/(?:datasets|models)/me/logs(?:/(\w[\w-]*)/main/?(.*))?")
_DOWNLOAD = re.compile(r"(?:/datasets)?/me/logs/resolve/main/(.*)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if download := _DOWNLOAD.fullmatch(path):
            first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{2**31}")))
            return self.answer(200, (folder / download[1]).read_bytes()[first : last + 1])
        if not (request := _API.fullmatch(path)):
            return self.answer(404, {}, "RepoNotFound")
        action, name = request.groups()
        if action == "tree" and not (folder / name).is_dir():
            return self.answer(404, {}, "EntryNotFound")
        return self.answer(200, getattr(self, action or "revision")(name, body))

    do_POST = do_GET

    def revision(self, name, body):
        return {"id": "me/logs", "sha": _COMMIT}

    def tree(self, name, body):
        return [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": path.relative_to(self.server.folder).as_posix(),
                "size": path.stat().st_size,
                "oid": _COMMIT,
            }
            for path in (self.server.folder / name).iterdir()
        ]

    def preupload(self, name, body):
        regular = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": file["path"], **regular} for file in json.loads(body)["files"]]}

    def commit(self, name, body):
        for change in (json.loads(line) for line in body.splitlines()[1:]):
            self.server.committed.append(change["value"]["path"])
            path = self.server.folder / change["value"]["path"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(change["value"]["content"]))
        url = f"http://{self.headers['Host']}/me/logs/commit/{_COMMIT}"
        return {"commitUrl": url, "commitOid": _COMMIT}

    def answer(self, status, contents, error_code=None):
        body = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def hub(folder):
    """Serves `folder` as the repository `me/logs`. The server lists the paths `committed`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder, server.committed = folder, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
