"""Loading and running embedding models with each runtime."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from ardor.errors import ArdorError, InvalidArgument, Unavailable
from ardor.search.embedding.download import find_weights
from ardor.search.embedding.external import MAX_RETRY_AFTER_SECONDS, EndpointEncoder
from ardor.search.embedding.model import load_model
from ardor.server.diagnostics import run_diagnostics
from ardor.settings import SearchSettings, Settings
from tests.support.indexes import TOOLS, build_index, create_tool_entries, search_names

PUBLISHED_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
TEXTS = list(TOOLS.values())
WEATHER_QUERY = "do I need an umbrella tomorrow?"


def open_model(**settings):
    return closing(load_model(SearchSettings(**settings)))


@pytest.fixture
def server(model):
    """An embeddings API on loopback. Set `failure` to a (status, body, headers) or to "hang"."""

    class EmbeddingsHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            http_server.log.append((self.path, self.headers["Authorization"], request["model"]))
            if http_server.failure == "hang":
                http_server.hanging.set()
                self.rfile.read(1)  # until the client disconnects
                return None
            if len(request["input"]) > http_server.max_batch_size:
                return self.send_body(413, '{"message": "batch size exceeds the maximum"}')
            if max(map(len, request["input"])) > http_server.max_text_length:
                return self.send_body(413, '{"message": "too many tokens"}')
            vectors = model.encoder.embed_texts(request["input"]).tolist()
            data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
            del data[0]["index"]  # as Gemini does
            self.send_body(*http_server.failure or (200, json.dumps({"data": data[::-1]})))

        def send_body(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), EmbeddingsHandler) as http_server:
        http_server.log, http_server.failure, http_server.hanging = [], None, threading.Event()
        http_server.max_batch_size = 32  # the default of Text Embeddings Inference
        http_server.max_text_length = 100_000
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield http_server
        http_server.shutdown()


def test_embedding_is_independent_of_batch(model):
    assert model.encode_texts(TEXTS) == [model.encode_texts([text])[0] for text in TEXTS]


def test_converted_graph_agrees_with_published_graph(model):
    with open_model(model=PUBLISHED_ONNX_MODEL) as published:
        assert published.name != model.name
        cosines = (published.encoder.embed_texts(TEXTS) * model.encoder.embed_texts(TEXTS)).sum(
            axis=1
        )
        assert cosines.min() > 0.97
        assert (
            search_names(build_index(published, create_tool_entries()), WEATHER_QUERY)[0]
            == "Skycast"
        )


def test_model_loads_from_directory_unless_corrupt(model, tmp_path):
    shutil.copytree(find_weights(SearchSettings())[0], tmp_path / "copy")
    for setting in ("model", "model_folder"):
        with open_model(**{setting: str(tmp_path / "copy")}) as copy:
            assert (copy.name, copy.encode_texts(TEXTS)) == (model.name, model.encode_texts(TEXTS))
    (tmp_path / "copy/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ArdorError, match="download it again"):
        open_model(model=str(tmp_path / "copy"))


@pytest.mark.parametrize("name", ["{}", "{}/absent", "not a name"])
def test_invalid_model_directory_or_name_is_rejected(tmp_path, name):
    with pytest.raises(InvalidArgument, match=r"tokenizer\.json|search\.model"):
        open_model(model=name.format(tmp_path))


def test_passage_texts_include_prefixes():
    with open_model(query_prefix="query: ", passage_prefix="passage: ") as prefixed:
        texts = prefixed.get_passage_texts(
            create_tool_entries()[0] | {"representativeQueries": ["Will it rain on C#?"]}, ()
        )
    assert texts == [f"passage: Skycast. {TOOLS['Skycast'][:-1]}", "query: rain C"]


def test_keyword_only_model_has_no_passages(keyword_model):
    assert keyword_model.get_passage_texts(create_tool_entries()[0], ()) == []
    assert not build_index(keyword_model, []).is_slow


def test_endpoint_receives_model_name_and_api_key(server, monkeypatch):
    monkeypatch.setenv("EMBEDDING_KEY", "sesame")
    with open_model(
        endpoint=f"{server.url}/v1/", model="mini", api_key_env="EMBEDDING_KEY"
    ) as remote:
        index = build_index(remote, create_tool_entries())
        assert index.is_slow
        assert search_names(index, WEATHER_QUERY)[0] == "Skycast"
    assert set(server.log) == {("/v1/embeddings", "Bearer sesame", "mini")}


@pytest.mark.parametrize(
    "failure",
    [
        (401, ""),
        (200, "<html>"),
        (200, '{"data":[]}'),
        (200, '{"data":[{"index":0,"embedding":[1]}]}'),
    ],
)
def test_invalid_endpoint_response_raises_unavailable(server, failure):
    with open_model(endpoint=server.url) as remote:
        server.failure = failure
        with pytest.raises(Unavailable, match=r"search\.endpoint"):
            remote.encode_texts(["text"])


@pytest.mark.parametrize("path", ["/deployments/mini", "/deployments/mini/embeddings"])
def test_endpoint_url_keeps_its_query(server, path):
    with open_model(endpoint=f"{server.url}{path}?api-version=2024-10-21"):
        assert server.log[0][0] == "/deployments/mini/embeddings?api-version=2024-10-21"


@pytest.mark.parametrize(("max_batch_size", "request_count"), [(32, 2), (10, 8)])
def test_batches_fit_the_endpoints_limit(server, model, max_batch_size, request_count):
    server.max_batch_size = max_batch_size
    texts = [f"text {number}" for number in range(64)]
    with open_model(endpoint=server.url) as remote:
        server.log.clear()
        vectors = remote.encoder.embed_texts(texts)
    assert len(server.log) == request_count
    assert np.allclose(vectors, model.encoder.embed_texts(texts), atol=1e-5)


def test_rejected_text_does_not_reduce_the_batch_size(server):
    with open_model(endpoint=server.url) as remote:
        server.failure = (422, "too many tokens")
        with pytest.raises(Unavailable, match=r"422.*too many tokens"):
            remote.encode_texts(["text"] * 4)
        server.failure, server.log[:] = None, []
        remote.encode_texts(["text"] * 32)
    assert len(server.log) == 1


@pytest.mark.parametrize(("header", "delay"), [("60", 60), ("999999", MAX_RETRY_AFTER_SECONDS)])
def test_no_request_is_sent_until_retry_after_elapses(server, header, delay):
    clock = SimpleNamespace(now=0)
    with closing(EndpointEncoder(server.url, SearchSettings(), None, lambda: clock.now)) as encoder:
        server.failure = (429, "quota exceeded", [("Retry-After", header)])
        for clock.now in (0, delay - 1):
            with pytest.raises(Unavailable) as error_info:
                encoder.embed_texts(["text"])
            assert (len(server.log), error_info.value.retry_after) == (1, delay - clock.now)
        server.failure, clock.now = None, delay
        assert len(encoder.embed_texts(["text"])) == 1


def test_error_body_is_shown_to_the_operator_only_and_without_the_key(server, monkeypatch, caplog):
    monkeypatch.setenv("EMBEDDING_KEY", "sesame")
    with open_model(endpoint=server.url, api_key_env="EMBEDDING_KEY") as remote:
        server.failure = (401, "key sesame of account 7 expired")
        with pytest.raises(Unavailable, match=r"key \*\*\* of account 7"):
            remote.encode_texts(["text"])
        with pytest.raises(Unavailable, match="HTTP 401") as error_info:
            remote.encoder.embed_queries(["text"])
    assert "account" not in str(error_info.value)
    assert "key *** of account 7" in caplog.text


def test_doctor_fails_if_the_endpoint_rejects_long_passages(server, tmp_path):
    def get_model_diagnostic():
        settings = Settings(data=tmp_path, search={"endpoint": server.url})
        return next(item for item in run_diagnostics(settings) if item.check == "model")

    assert get_model_diagnostic().outcome == "ok"
    server.max_text_length = 200
    diagnostic = get_model_diagnostic()
    assert (diagnostic.outcome, "too many tokens" in diagnostic.detail) == ("failed", True)


def test_search_times_out_on_stalled_endpoint(server, monkeypatch):
    monkeypatch.setattr("ardor.search.embedding.external.QUERY_TIMEOUT_SECONDS", 0.1)
    with open_model(endpoint=server.url) as remote:
        index = build_index(remote, create_tool_entries()[:1])
        server.failure = "hang"
        with pytest.raises(Unavailable, match=r"search\.endpoint.* within 0\.1 s"):
            search_names(index, WEATHER_QUERY)


def test_close_cancels_pending_endpoint_requests(server):
    with open_model(endpoint=server.url) as remote, ThreadPoolExecutor() as pool:
        server.failure = "hang"
        future = pool.submit(remote.encode_texts, ["text"])
        assert server.hanging.wait(30)
        remote.close()
        assert "closed" in str(future.exception(30))
        with pytest.raises(Unavailable, match="closed"):
            remote.encode_texts(["text"])


def test_unset_api_key_variable_is_rejected(server):
    with pytest.raises(InvalidArgument, match="api_key_env"):
        open_model(endpoint=server.url, api_key_env="NO_SUCH_VARIABLE")


def test_sentence_transformers_runtime_requires_extra(model):
    if not find_spec("sentence_transformers"):
        with pytest.raises(ArdorError, match=r"pip install '\.\[sentence-transformers\]'"):
            open_model(runtime="sentence-transformers")
        return
    with open_model(runtime="sentence-transformers") as original:
        assert (
            np.diag(original.encoder.embed_texts(TEXTS) @ model.encoder.embed_texts(TEXTS).T).min()
            > 0.97
        )
