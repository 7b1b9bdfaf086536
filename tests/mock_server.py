"""A loopback mock of huggingface.co, Zenodo and GitHub, with fault injection."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class LoggedRequest(NamedTuple):
    """One request that the server received."""

    method: str
    path: str
    range_header: str | None


class MockRequestHandler(BaseHTTPRequestHandler):
    """Serves files, and the two endpoints of the Hugging Face API that a model download calls."""

    def log_message(self, *_):
        pass

    def do_HEAD(self):  # noqa: N802
        self.route_request()

    def do_GET(self):  # noqa: N802
        with suppress(ConnectionError):
            self.route_request()

    def route_request(self):
        """Respond with model metadata or a file, depending on the request's path."""
        path = unquote(urlsplit(self.path).path).lstrip("/")
        self.commit = self.server.commit
        if path.startswith("api/models/"):
            self.send_model_metadata(*path.split("/")[2:])
        elif self.headers["User-Agent"].startswith("python-requests"):  # Zenodo has rejected this User-Agent
            self.send_headers(403)
        elif "/resolve/" in path:
            repository, _, remainder = path.partition("/resolve/")
            revision, _, file_name = remainder.partition("/")
            self.commit = self.resolve_revision(revision)
            self.send_file(f"{repository}/{file_name}")
        else:
            self.send_file(path)

    def resolve_revision(self, revision):
        """Return the commit hash that `revision` refers to."""
        return self.server.commit if revision == "main" else revision

    def send_headers(self, status, headers=None):
        """Send `status` and `headers`. The content length defaults to 0."""
        self.send_response(status)
        for name, value in ({"Content-Length": 0, "X-Repo-Commit": self.commit} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()

    def send_model_metadata(self, owner, model, endpoint="revision", revision="main"):
        """Respond to `list_repo_tree` if `endpoint` is "tree", and otherwise to `model_info`."""
        self.server.request_log.append(LoggedRequest(self.command, f"api/models/{owner}/{model}", None))
        model_directory = self.server.folder / owner / model
        file_paths = [path for path in model_directory.rglob("*") if path.is_file()]
        sizes = {path.relative_to(model_directory).as_posix(): path.stat().st_size for path in file_paths}
        if not sizes:
            self.send_headers(404, {"X-Error-Code": "RepoNotFound"})
            return
        if endpoint == "tree":
            metadata = [{"type": "file", "path": name, "size": size, "oid": "0" * 40} for name, size in sizes.items()]
        else:
            siblings = [{"rfilename": name} for name in sizes]
            metadata = {"id": f"{owner}/{model}", "sha": self.resolve_revision(revision), "siblings": siblings}
        body = json.dumps(metadata).encode()
        self.send_headers(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def send_file(self, relative_path):
        """Send the file at `relative_path`, or the requested range of it, applying the next fault to a GET."""
        server = self.server
        server.request_log.append(LoggedRequest(self.command, relative_path, self.headers.get("Range")))
        fault = server.faults.pop(0) if self.command == "GET" and server.faults else None
        if isinstance(fault, int):
            self.send_headers(fault, {"Retry-After": 0})
            return
        path = server.folder / relative_path
        if not path.is_file():
            self.send_headers(404)  # without X-Error-Code, which a mirror may omit
            return

        size = path.stat().st_size
        range_header = self.headers.get("Range") if server.supports_ranges else None
        start = int(range_header.removeprefix("bytes=").rstrip("-")) if range_header else 0
        if start >= size > 0:
            self.send_headers(416)
            return
        content_length = size - start
        etag = hashlib.sha1(f"{relative_path} {size}".encode()).hexdigest()
        headers = {"Content-Length": content_length, "ETag": f'"{etag}"'}
        if range_header:
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self.send_headers(206 if range_header else 200, headers)

        with path.open("rb") as file:
            file.seek(start)
            if fault:
                faulty_bodies = {"cut": file.read(content_length // 2), "garbled": bytes(content_length)}
                self.wfile.write(faulty_bodies[fault])
            elif self.command == "GET":
                shutil.copyfileobj(file, self.wfile, 2**22)


class MockServer(ThreadingHTTPServer):
    """Serves `root_directory` on a free loopback port.

    Each download consumes the first entry of `faults`: an HTTP status code, "cut" (half of the body), "garbled"
    (a body of zeros) or None (no fault). `commit` is the hash of every repository's main branch.
    """

    def __init__(self, root_directory):
        super().__init__(("127.0.0.1", 0), MockRequestHandler)
        self.folder = root_directory
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "a" * 40
        self.supports_ranges = True
        self.faults = []
        self.request_log = []


@contextmanager
def serve_directory(root_directory):
    """Yield a `MockServer` for `root_directory` that runs in a background thread."""
    with MockServer(root_directory) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def get_mirror_environment(url, cache_directory):
    """Return environment variables that redirect every download to `url`, with models cached in `cache_directory`."""
    return {
        "WEEDREPRO_ZENODO_URL": url,
        "WEEDREPRO_GITHUB_URL": url,
        "WEEDREPRO_GITHUB_FILES_URL": url,
        "HF_ENDPOINT": url,
        "HF_HUB_CACHE": str(cache_directory),
        "HF_HUB_OFFLINE": "0",
        "NO_PROXY": "127.0.0.1",
    }
