"""As much of the Hub's HTTP API as a push needs, with weights going through Git LFS."""

import base64
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import yaml

TOKEN = "hf_loopback0token"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)


class LoopbackHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.requests = {}, {}, []
        self.role = "write"
        self.failures = {}
        """A part of a path, and the status that it gets."""
        self.accepts_uploads = Event()
        self.accepts_uploads.set()

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.accepts_uploads.set()
        self.shutdown()
        self.server_close()

    def answer(self, path, body, authorization):
        self.requests.append(path)
        for part, status in self.failures.items():
            if part in path:
                return status, {"error": "Out of order"}
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if authorization != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        if path == "/api/whoami-v2":
            return 200, {"name": "ada", "auth": {"accessToken": {"role": self.role}}}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path == "/api/validate-yaml":
            base = yaml.safe_load(json.loads(body)["content"].split("---\n")[1]).get("base_model", "")
            return (400, {"errors": [{"message": "base_model"}]}) if base.startswith("/") else (200, {})
        if path.endswith("/objects/batch"):
            return 200, {"objects": [self._upload_slot(blob) for blob in json.loads(body)["objects"]]}
        name, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/?([^/]*).*", path).groups()
        if name not in self.repos:
            return 404, {"error": "Repository not found"}
        if action == "preupload":
            self.accepts_uploads.wait(120)
            return 200, {"files": [_upload_mode(file["path"]) for file in json.loads(body)["files"]]}
        if action == "commit":
            return self._commit(name, map(json.loads, body.splitlines()))
        return 200, {"id": name, "private": self.repos[name].private}

    def _create(self, request):
        name = f"{request['organization'] or 'ada'}/{request['name']}"
        if not name.startswith("ada/"):
            return 403, {"error": "You cannot create a model under this namespace"}
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(request.get("visibility") == "private"))
        return status, {"url": f"{self.url}/{name}"}

    def _upload_slot(self, blob):
        return blob | {"actions": {"upload": {"href": f"{self.url}/blobs/{blob['oid']}"}}}

    def _commit(self, name, operations):
        for operation in operations:
            file = operation["value"]
            if operation["key"] == "file":
                self.repos[name].files[file["path"]] = base64.b64decode(file["content"])
            elif operation["key"] == "lfsFile":
                self.repos[name].files[file["path"]] = self.blobs[file["oid"]]
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}


def _upload_mode(path):
    mode = "lfs" if path.endswith(".safetensors") else "regular"
    return {"path": path, "uploadMode": mode, "shouldIgnore": False}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path.partition("?")[0], body, self.headers["Authorization"])
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass
