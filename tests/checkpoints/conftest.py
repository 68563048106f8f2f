"""A hub on the loopback interface, which fails on demand."""

import hashlib
import http.server
import shutil
import threading
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

COMMIT = "a" * 40


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """`failures` has the statuses with which a file is next answered.

    `folders` has the files of a repository, or of a repository@revision, in place of `files`.
    """
    files = shutil.copytree(tiny_folder, tmp_path / "files")

    def commit_of(revision):
        return COMMIT if revision == "main" else hashlib.sha1(revision.encode()).hexdigest()

    def folder_of(repository, commit):
        for name, folder in server.folders.items():
            own, _, revision = name.partition("@")
            if (own, commit_of(revision or "main")) == (repository, commit):
                return folder
        return files if commit == COMMIT else tmp_path / "nothing"

    def list_repo_files(repository, revision):
        return [path.name for path in folder_of(repository, revision or COMMIT).glob("*")]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            repository, _, rest = unquote(self.path[1:]).partition("/resolve/")
            revision = rest.rpartition("/")[0]
            commit = revision if len(revision) == 40 else commit_of(revision)
            files = folder_of(repository, commit)
            server.asked.append(name)
            failures = server.failures.get(name)
            status = failures.pop() if failures else 200 if (files / name).is_file() else 404
            content = (files / name).read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if status == 200:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.failures, server.asked, server.files = {}, [], files
        server.folders = {}
        monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
        address = (
            f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
