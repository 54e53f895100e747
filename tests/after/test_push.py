"""`acctrain push` against a mock of the Hub on loopback. It has never been run against the real one."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from harness import BIN, run


class Hub(BaseHTTPRequestHandler):
    """It keeps `server.models`, each with `private` and its `files`."""

    def do_GET(self):
        name = urlsplit(self.path).path.removeprefix("/api/models/")
        model = self.server.models.get(name)
        files = [{"rfilename": file} for file in model["files"]] if model else []
        self.answer(200 if model else 404, {"id": name, "private": model and model["private"], "siblings": files})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlsplit(self.path).path
        models = self.server.models
        if path == "/api/validate-yaml":
            return self.answer(200, {})
        if self.headers["Authorization"] != "Bearer made-up":
            return self.answer(401, {"error": "Invalid credentials"})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in models else 200
            models.setdefault(
                name, {"private": asked.get("private") or asked.get("visibility") == "private", "files": {}}
            )
            return self.answer(status, {"url": f"http://{self.headers['Host']}/{name}"})
        _, _, _, owner, name, action, _ = path.split("/")
        if action == "preupload":
            files = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.answer(200, {"files": files})
        files = models[f"{owner}/{name}"]["files"]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        url = f"http://{self.headers['Host']}/{owner}/{name}/commit/{'0' * 40}"
        return self.answer(200, {"commitUrl": url, "commitOid": "0" * 40})

    def answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
    env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}

    def push(*words, ok=True, token="made-up"):
        return run(BIN / "acctrain", "push", *words, ok=ok, env=env | {"HF_TOKEN": token}).stdout

    yield server.models, push
    server.shutdown()


def test_it_sends_the_export_privately_and_nothing_else(hub, run_of, tmp_path):
    models, push = hub
    folder = shutil.copytree(run_of("single-label").run, tmp_path / "run")
    expected = {path.name: path.read_bytes() for path in (folder / "model").glob("[!.]*")}
    (folder / "model/customers.csv").write_text("secret")
    assert push(folder, "team/router").strip().endswith("/team/router")
    assert models == {"team/router": {"private": True, "files": expected}}
    models["team/router"]["files"] |= {"adapter_config.json": b"", "notes.txt": b""}
    assert "in another form (adapter_config.json)" in push(folder, "team/router", ok=False)
    push(folder / "model", "team/router", "--overwrite")
    assert models["team/router"]["files"] == expected | {"notes.txt": b""}


def test_nothing_becomes_public_unasked(hub, run_of):
    models, push = hub
    folder = run_of("single-label").run
    models["team/open"] = {"private": False, "files": {}}
    assert "exists and is public" in push(folder, "team/open", ok=False) and not models["team/open"]["files"]
    push(folder, "team/new", "--public")
    assert not models["team/new"]["private"] and "model.safetensors" in models["team/new"]["files"]
    assert "may not write" in push(folder, "team/other", ok=False, token="wrong")
    assert "hf auth login" in push(folder, "team/other", ok=False, token="")
