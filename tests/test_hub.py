"""Pins and hub datasets, through the real clients, against a small hub on loopback."""

import hashlib
import io
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mbt_stages.store import Store
from support import mbt_run


def parquet(answer):
    row = {"id": "1", "question": "Q", "answer": answer, "context": {"title": ["T"], "sentences": [["s"]]}}
    data = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([row]), data)
    return data.getvalue()


CARD = {"configs": [{"config_name": "distractor", "data_files": [{"split": "validation", "path": "dev.parquet"}]}]}
COMMITS = {
    commit: {"README.md": f"---\n{json.dumps(CARD)}\n---\n".encode(), "dev.parquet": parquet(answer)}
    for commit, answer in (("a" * 40, "yes"), ("b" * 40, "no"))
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        commit = next((commit for commit in COMMITS if commit in path), self.server.main)
        files, name = COMMITS[commit], path.rpartition("/")[2]
        listing = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files.items()]
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "lab/gated" in path:
            self.reply(401, b"", **{"X-Error-Code": "GatedRepo"})
        elif "lab/qa" not in path:
            self.reply(404, b"", **{"X-Error-Code": "RepoNotFound"})
        elif "/resolve/" in path and name in files:
            self.reply(200, files[name], ETag=hashlib.sha256(files[name]).hexdigest(), **{"X-Repo-Commit": commit})
        elif path.endswith(f"/tree/{commit}") or "/paths-info/" in path:
            self.reply(200, json.dumps(listing).encode())
        elif "/resolve/" in path or "/tree/" in path:
            self.reply(404, b"", **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            info = {
                "id": "lab/qa",
                "sha": commit,
                "cardData": CARD,
                "siblings": [{"rfilename": name} for name in files],
            }
            self.reply(200, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(toy_spec, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = "a" * 40
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_XET": "1", "HF_DATASETS_OFFLINE": "0"}
        source = ["--set", "datasets.test={hub: lab/qa, config: distractor, split: validation}", "--only", "base"]
        server.run = lambda command, *more: mbt_run(command, toy_spec, *source, *more, cwd=tmp_path, env=env)
        yield server
        server.shutdown()


def test_a_branch_is_pinned_at_first_use_and_moves_only_on_update(hub, tmp_path):
    def answers():
        store = Store(tmp_path / ".mbt")
        return sorted(row["answer"] for key in store.finished() if key.startswith("load") for row in store.rows(key))

    assert hub.run("plan").returncode == 0
    assert not (tmp_path / ".mbt").exists()
    first = hub.run("apply")
    assert (first.returncode, answers()) == (0, ["yes"]), first.stderr
    hub.main = "b" * 40
    assert "0 to run" in hub.run("apply").stderr
    assert (hub.run("apply", "--update").returncode, answers()) == (0, ["no", "yes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            "students.toy.model=lab/nothing",
            "The hub has no model lab/nothing that may be read from here. Check the name",
        ),
        ("students.toy.model=lab/gated", "The model lab/gated is gated. Accept its terms"),
        ("students.toy.model=lab/qa", "has no .safetensors weights"),
        ("datasets.test.hub=lab/nothing", "The hub has no dataset lab/nothing"),
        ("datasets.test.split=test", "lab/qa could not be loaded. Check its `config` and `split`"),
    ],
)
def test_what_the_hub_lacks_gets_one_message(hub, change, message):
    result = hub.run("apply", "--set", change)
    assert (result.returncode, result.stderr.count(message)) == (1, 1), result.stderr
    assert "Traceback" not in result.stderr
