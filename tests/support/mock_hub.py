"""A hub on loopback that serves the real clients of Hugging Face and ModelScope."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "acme/tiny"
GATED_MODEL = "acme/gated"
LISTING = "the list of files"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.requests = []
        self.files_requested = set()
        self.faults = {}
        """By LISTING, a file's name or (method, name): the HTTP statuses of its next answers."""
        self.answering = threading.Event()
        self.answering.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files, refs=("main", "master")):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = {
            name: data if isinstance(data, bytes) else data.encode() for name, data in files.items()
        }
        self.refs.update(dict.fromkeys((*refs, commit), commit))
        return commit

    def stop(self):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.answering.wait()
        url = urlsplit(self.path)
        query = {key: values[0] for key, values in parse_qs(url.query).items()}
        if match := re.fullmatch(r"/api/models/(.+)/revision/(.+)", url.path):
            self.answer(match[1], unquote(match[2]), self.list_as_hugging_face)
        elif match := re.fullmatch(r"/api/models/(.+)/tree/(.+)", url.path):
            self.answer(match[1], unquote(match[2]), self.list_as_tree)
        elif match := re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", url.path):
            self.answer(match[1], unquote(match[2]), self.send_file, unquote(match[3]))
        elif match := re.fullmatch(r"/api/v1/models/(.+)/repo/files", url.path):
            self.answer(match[1], query["Revision"], self.list_as_modelscope)
        elif match := re.fullmatch(r"/api/v1/models/(.+)/repo", url.path):
            self.answer(match[1], query["Revision"], self.send_file, query["FilePath"])
        else:
            self.refuse(404, "NoSuchRoute")

    do_HEAD = do_GET

    def answer(self, model, revision, respond, *args):
        faults = self.server.faults
        if statuses := faults.get(args[0] if args else LISTING) or faults.get((self.command, *args)):
            self.refuse(statuses.pop(0), "Refused")
        elif model == GATED_MODEL and respond == self.send_file:
            self.refuse(403, "GatedRepo")
        elif model not in (MODEL, GATED_MODEL):
            self.refuse(404, "RepoNotFound")
        elif revision not in self.server.refs:
            self.refuse(404, "RevisionNotFound")
        else:
            respond(self.server.refs[revision], *args)

    def list_as_hugging_face(self, commit):
        siblings = [{"rfilename": name} for name in self.server.commits[commit]]
        self.send(200, json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode())

    def list_as_tree(self, commit):
        files = self.server.commits[commit].items()
        entries = [{"type": "file", "path": name, "size": len(data), "oid": commit} for name, data in files]
        self.send(200, json.dumps(entries).encode())

    def list_as_modelscope(self, commit):
        commits = list(self.server.commits.items())
        entries = []
        for name, data in self.server.commits[commit].items():
            # An entry names the commit that brought its contents.
            date = next(date for date, (_, files) in enumerate(commits) if files.get(name) == data)
            entry = {
                "Path": name,
                "Type": "blob",
                "Size": len(data),
                "Sha256": hashlib.sha256(data).hexdigest(),
            }
            entries.append(entry | {"Revision": commits[date][0], "CommittedDate": date})
        self.send(200, json.dumps({"Code": 200, "Success": True, "Data": {"Files": entries}}).encode())

    def send_file(self, commit, name):
        self.server.files_requested.add(name)
        data = self.server.commits[commit].get(name)
        if data is None:
            self.send(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.send(200, data, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    def refuse(self, status, code):
        self.send(status, json.dumps({"Code": status, "Message": code}).encode(), {"X-Error-Code": code})

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
