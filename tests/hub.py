"""A small Hugging Face hub, for the real clients."""

import hashlib
import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

CARD = {"configs": [{"config_name": "distractor", "data_files": [{"split": "validation", "path": "dev.parquet"}]}]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "lab/gated" in path or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            self.reply(401, b"", **{"X-Error-Code": "GatedRepo"})
        elif repo := next((repo for repo in hub.repos if repo in path), None):
            commits = hub.repos[repo]
            commit = next((commit for commit in commits if commit in path), hub.main or min(commits))
            self.serve(repo, commit, commits[commit], path)
        else:
            self.reply(404, b"", **{"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_POST = do_GET

    def serve(self, repo, commit, files, path):
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "/resolve/" in path and name in files:
            self.server.downloads.update([name] * (self.command == "GET"))
            self.reply(200, files[name], ETag=hashlib.sha256(files[name]).hexdigest(), **{"X-Repo-Commit": commit})
        elif path.endswith(f"/tree/{commit}") or "/paths-info/" in path:
            listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
            self.reply(200, json.dumps(listing).encode())
        elif "/resolve/" in path or "/tree/" in path:
            self.reply(404, b"", **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            info |= {"cardData": CARD} if "README.md" in files else {}
            self.reply(200, json.dumps(info).encode())

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(repos, address="127.0.0.1", token=None):
    """`repos` has each one's files by commit. `main` is the first commit until the test moves it."""
    with ThreadingHTTPServer((address, 0), _Handler) as hub:
        hub.repos, hub.token, hub.main, hub.downloads = repos, token, None, Counter()
        hub.url = f"http://{address}:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
