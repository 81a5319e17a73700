"""As much of the Hugging Face Hub as `datasets` and hf:// need to read a data set, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40
LARGE = (".pq", ".gz")
"""Files that lie in Git LFS, behind a redirect."""


def _entry(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
    stored = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
    return entry | {"oid": COMMIT, "lfs": stored} if path.endswith(LARGE) else entry


@contextlib.contextmanager
def serving(repositories):
    """The address of a Hub with `{repository: {file: bytes}}`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            name = "/".join(path.partition("datasets/")[2].split("/")[:2])
            if name not in repositories:
                return self.reply(b"{}", 404, "RepoNotFound")
            files, rest = repositories[name], path.partition(name)[2]
            entries = [_entry(*each) for each in files.items()]
            folders = {str(above) for file in files for above in PurePosixPath(file).parents[:-1]}
            entries += [{"type": "directory", "path": folder, "oid": COMMIT} for folder in folders]
            verb, _, file = [*rest.lstrip("/").split("/", 2), "", ""][:3]
            if verb == "resolve" and file.endswith(LARGE) and file in files:
                linked = {"X-Linked-Etag": f'"{hashlib.sha256(files[file]).hexdigest()}"'}
                return self.reply(b"", 302, more=linked | {"Location": f"/datasets/{name}/cdn/main/{file}"})
            if verb in ("resolve", "cdn") and file in files:
                return self.reply(files[file])
            if verb == "tree" and file in folders:
                entries = [each for each in entries if each["path"].startswith(f"{file}/")]
            elif verb in ("resolve", "tree") and file:
                return self.reply(b"{}", 404, "EntryNotFound")
            if verb == "paths-info":
                entries = [each for each in entries if each["path"] in parse_qs(body)["paths"]]
            found = entries if verb in ("tree", "paths-info") else {"id": name, "sha": COMMIT}
            return self.reply(json.dumps(found).encode())

        do_HEAD = do_POST = do_GET

        def reply(self, content, status=200, error="", more=None):
            headers = {"ETag": hashlib.sha1(content).hexdigest()} | (more or {})
            if status == 200 and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
                status, content = 206, content[int(span[1]) : int(span[2]) + 1]
            self.send_response(status)
            headers["Content-Length"] = len(content)
            for key, value in (headers | {"X-Repo-Commit": COMMIT, "X-Error-Code": error}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command != "HEAD"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
