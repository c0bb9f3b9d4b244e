"""A Hugging Face hub on loopback that serves one folder as owner/model, with a cache of its own."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from huggingface_hub import constants
from huggingface_hub.utils import _http


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        name = re.sub("^/owner/model/resolve/(main|a{40})/", "", self.path)
        failure = hub.failures.get(name) or hub.failures.get("*")
        if failure == "hang up":
            return
        if failure:
            self.reply(failure)
        elif self.path.startswith("/api/models/owner/model/tree/") and not hub.is_mirror:
            files = [str(path.relative_to(hub.folder)) for path in hub.folder.rglob("*") if path.is_file()]
            self.reply(200, json.dumps([{"type": "file", "path": f, "size": 1, "oid": "0"} for f in files]).encode())
        elif name != self.path and (hub.folder / name).is_file():
            body = (hub.folder / name).read_bytes()
            self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40})
        else:
            self.reply(404, headers={} if hub.is_mirror else {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(folder, cache, monkeypatch, is_mirror=False):
    """A mirror has no listing, and its 404 is bare. `failures` maps a file, or "*", to a status or to "hang up"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.folder, hub.is_mirror, hub.failures = folder, is_mirror, {}
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))  # its retries
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
