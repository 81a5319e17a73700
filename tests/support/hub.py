"""As much of the Hugging Face Hub as `datasets` needs to download a data set, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40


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
            entries = [{"type": "file", "path": k, "size": len(v), "oid": COMMIT} for k, v in files.items()]
            verb, _, file = [*rest.lstrip("/").split("/", 2), "", ""][:3]
            if verb == "resolve" and file in files:
                return self.reply(files[file])
            if verb in ("resolve", "tree") and file:
                return self.reply(b"{}", 404, "EntryNotFound")
            if verb == "paths-info":
                entries = [each for each in entries if each["path"] in parse_qs(body)["paths"]]
            found = entries if verb in ("tree", "paths-info") else {"id": name, "sha": COMMIT}
            return self.reply(json.dumps(found).encode())

        do_HEAD = do_POST = do_GET

        def reply(self, content, status=200, error=""):
            self.send_response(status)
            headers = {"Content-Length": len(content), "ETag": hashlib.sha1(content).hexdigest()}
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
