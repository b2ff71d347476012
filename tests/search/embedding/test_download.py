"""Downloading the default model, from a Hub on loopback that serves the real files."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import onnx
import pytest

from ardor.errors import InvalidArgument
from ardor.search.embedding.download import PINNED_REVISIONS, find_weights
from ardor.settings import DEFAULT_MODEL, SearchSettings

REVISION = PINNED_REVISIONS[DEFAULT_MODEL]
LOAD_MODEL = (
    "from ardor.search.embedding.model import *; import sys; load_model(SearchSettings());"
    "assert not {'onnx', 'faiss'} & sys.modules.keys()"
)


@pytest.fixture
def hub():
    with serve_model(find_weights(SearchSettings())[0]) as server:
        yield server


@pytest.fixture
def external_data_model(tmp_path):
    """A directory with a published graph whose tensors are in `onnx/model.onnx_data`."""
    source_directory, weights = find_weights(SearchSettings(model="Xenova/all-MiniLM-L6-v2"))
    directory = tmp_path / "model"
    (directory / "onnx").mkdir(parents=True)
    shutil.copy(source_directory / "tokenizer.json", directory)
    onnx.save(
        onnx.load(weights),
        directory / "onnx/model.onnx",
        save_as_external_data=True,
        location="model.onnx_data",
    )
    return directory


@contextmanager
def serve_model(directory):
    """Serve `directory` as the pinned revision while `is_available` is True, or else 403."""
    files = {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
    tree = [{"type": "file", "oid": name, "size": len(files[name]), "path": name} for name in files]
    routes = {f"/{DEFAULT_MODEL}/resolve/{REVISION}/{name}": files[name] for name in files}
    routes[f"/api/models/{DEFAULT_MODEL}/tree/{REVISION}"] = json.dumps(tree).encode()

    class HubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requested_paths.append(self.path)
            body = routes.get(self.path.partition("?")[0], b"") if server.is_available else b""
            self.send_response(200 if body else 403)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", REVISION)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.requested_paths, server.is_available = [], True
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load_model_in_subprocess(hub, **variables):
    endpoint = {"HF_ENDPOINT": f"http://localhost:{hub.server_port}", "NO_PROXY": "localhost"}
    return subprocess.run(
        [sys.executable, "-c", LOAD_MODEL],
        env=os.environ | endpoint | variables,
        capture_output=True,
        text=True,
    )


def test_cached_model_makes_no_request(hub):
    result = load_model_in_subprocess(hub)
    assert (result.returncode, hub.requested_paths) == (0, []), result.stderr


def test_first_start_downloads_without_progress_bars_despite_huge_timeouts(hub, tmp_path):
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "1500000000")
    result = load_model_in_subprocess(hub, HF_HUB_CACHE=str(tmp_path), **timeouts)
    assert (result.returncode, result.stderr) == (0, "")
    assert [path.name for path in tmp_path.glob("*/snapshots/*")] == [REVISION]


def test_failed_download_reports_cause_and_alternatives(hub, tmp_path):
    hub.is_available = False
    message = load_model_in_subprocess(hub, HF_HUB_CACHE=str(tmp_path)).stderr.splitlines()[-1]
    for expected in ("ArdorError", "403 Forbidden", "search.model_folder", "search.keyword_only"):
        assert expected in message


def test_external_data_is_downloaded_also_if_only_the_graph_is_cached(
    external_data_model, tmp_path
):
    cache = tmp_path / "cache"
    variables = {"HF_HUB_CACHE": str(cache), "HF_ASSETS_CACHE": str(tmp_path / "assets")}
    with serve_model(external_data_model) as hub:
        for _ in range(2):
            result = load_model_in_subprocess(hub, **variables)
            assert result.returncode == 0, result.stderr
            [data_file] = cache.glob("*/snapshots/*/onnx/model.onnx_data")
            data_file.resolve().unlink()


@pytest.mark.parametrize(
    ("location", "message"),
    [(b"model.onnx_gone", "lacks 'onnx/model.onnx_gone'"), (b"../../onnx_data", "outside")],
)
def test_missing_or_outside_external_data_is_rejected(external_data_model, location, message):
    graph = external_data_model / "onnx/model.onnx"
    graph.write_bytes(graph.read_bytes().replace(b"model.onnx_data", location))
    with pytest.raises(InvalidArgument, match=message):
        find_weights(SearchSettings(model_folder=external_data_model))
