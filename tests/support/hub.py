"""As much of the Hugging Face hub as it takes to download a repository, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextlib.contextmanager
def serving_hub(repositories):
    pages = {}
    for name, folder in repositories.items():
        files = [{"rfilename": file.name, "size": file.stat().st_size} for file in folder.iterdir()]
        about = {"id": name, "sha": COMMIT, "siblings": files}
        for suffix in ("", "/revision/main"):
            pages[f"/api/models/{name}{suffix}"] = json.dumps(about).encode()
        tree = [
            {"type": "file", "path": one["rfilename"], "size": one["size"], "oid": COMMIT}
            for one in files
        ]
        pages[f"/api/models/{name}/tree/{COMMIT}"] = json.dumps(tree).encode()
        for file in folder.iterdir():
            for revision in (COMMIT, "main"):
                pages[f"/{name}/resolve/{revision}/{file.name}"] = file.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = pages.get(self.path.partition("?")[0])
            self.send_response(404 if page is None else 200)
            self.send_header("Content-Length", str(len(page or b"")))
            self.send_header("ETag", hashlib.sha1(page or b"").hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            return page or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
