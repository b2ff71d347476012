"""The second model, which embeds the languages that the default model cannot read.

Its files are converted so that a server holds only the layers in memory. The word embeddings, which
are two thirds of the weights, are read from disk for each text.
"""

import subprocess
import sys
import threading
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import override

import numpy as np

from ardor.errors import ArdorError, Unavailable
from ardor.search.arrays import Array, normalize_vectors
from ardor.search.embedding.byte_pairs import BytePairTokenizer
from ardor.search.embedding.download import CONVERSION_FORMAT, GRAPH_FILE, MULTILINGUAL_MODEL
from ardor.search.embedding.encoders import Encoder, build_graph_inputs, open_session
from ardor.settings import MAX_TOKENS

FINGERPRINT = "d11a868b9be90168"
"""The fingerprint of the weights and the tokenizer at the pinned revision."""
DIMENSION_COUNT = 384
ENCODER_NAME = f"multilingual1:{FINGERPRINT}"
"""Increment its number whenever a passage would get a different embedding."""
TOKEN_TABLE_FILE = "token-table.npy"
WORD_EMBEDDINGS_FILE = "word-embeddings.bin"
WORD_EMBEDDING_DTYPE = np.dtype([("values", np.int8, DIMENSION_COUNT), ("scale", "<f4")])

_DIRECTORY_NAME = f"{FINGERPRINT}-multilingual-{CONVERSION_FORMAT}"
_START_TOKEN_ID, _END_TOKEN_ID = 179_934, 179_938
_MIN_QUERY_TEXT_TOKENS = 64
_MAX_KEYWORD_QUERY_TOKENS = 6
_MIN_CHARACTERS_PER_TOKEN = 3
_PROCESS_POLL_SECONDS = 0.1


class MultilingualEncoder(Encoder):
    """Runs the converted files in `directory`. Raises `ArdorError` if they are corrupt."""

    name = ENCODER_NAME
    prefers_batches = False

    def __init__(self, directory: Path) -> None:
        self._file_lock = threading.Lock()
        try:
            self._tokenizer = BytePairTokenizer(np.load(directory / TOKEN_TABLE_FILE))
            self._session = open_session(directory / GRAPH_FILE, is_converted=True)
            path = directory / WORD_EMBEDDINGS_FILE
            if path.stat().st_size <= _END_TOKEN_ID * WORD_EMBEDDING_DTYPE.itemsize:
                raise EOFError(f"{path.name} is truncated")
            # A memory map would become resident, because the kernel also maps adjacent pages.
            self._word_embeddings = path.open("rb", buffering=0)
        except Exception as error:  # the runtime has no base class for its errors
            raise ArdorError(
                f"a model file in {directory} is corrupt ({error}); delete the directory"
            ) from None

    @override
    def embed_texts(self, texts: Sequence[str]) -> Array:
        return normalize_vectors(np.array([self._embed_text(text, MAX_TOKENS) for text in texts]))

    @override
    def embed_queries(self, texts: Sequence[str]) -> Array:
        """Divide `MAX_TOKENS` among `texts`, which bounds the latency of a long query."""
        texts = [f" {text}" if self._is_keyword_query(text) else text for text in texts]
        max_tokens = max(MAX_TOKENS // len(texts), _MIN_QUERY_TEXT_TOKENS)
        return normalize_vectors(np.array([self._embed_text(text, max_tokens) for text in texts]))

    @override
    def close(self) -> None:
        self._word_embeddings.close()

    def can_read(self, word: str) -> bool:
        """Return False if the ASCII `word` resembles random letters, which need short tokens."""
        token_count = len([*self._tokenizer.iter_token_ids(f" {word}")])
        return token_count * _MIN_CHARACTERS_PER_TOKEN <= len(word)

    def _is_keyword_query(self, text: str) -> bool:
        """Return True if `text` needs a leading space, which keeps its first word in one token."""
        token_ids = islice(self._tokenizer.iter_token_ids(text), _MAX_KEYWORD_QUERY_TOKENS, None)
        return next(token_ids, None) is None

    def _embed_text(self, text: str, max_tokens: int) -> Array:
        text_ids = islice(self._tokenizer.iter_token_ids(text), max_tokens - 2)
        ids = [_START_TOKEN_ID, *text_ids, _END_TOKEN_ID]
        with self._file_lock:
            rows = np.frombuffer(b"".join(map(self._read_row, ids)), WORD_EMBEDDING_DTYPE)
        inputs = build_graph_inputs(len(ids), output_count=1)
        inputs["embeddings"] = (rows["values"] * rows["scale"][:, None])[None]
        embedding: Array = self._session.run(None, inputs)[0][0, 0]
        return embedding

    def _read_row(self, token_id: int) -> bytes:
        self._word_embeddings.seek(token_id * WORD_EMBEDDING_DTYPE.itemsize)
        return self._word_embeddings.read(WORD_EMBEDDING_DTYPE.itemsize)


def find_converted_directory(fallback_directory: Path) -> Path | None:
    """Return the directory of the converted files, or None if they do not exist yet."""
    directories = (parent / _DIRECTORY_NAME for parent in _list_parents(fallback_directory))
    return next(filter(Path.is_dir, directories), None)


def create_converted_directory(
    model_directory: Path | None, fallback_directory: Path, stopping: threading.Event
) -> Path:
    """Convert the files in `model_directory`, or download them if it is None, in a subprocess.

    The result is stored beside the Hub's cache, or under `fallback_directory` if that is read-only.
    Raises `Unavailable` as soon as `stopping` is set, and `ArdorError` on failure.
    """
    for parent in _list_parents(fallback_directory):
        try:
            parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=parent) as temporary_directory:
                output_directory = Path(temporary_directory, "model")
                _run_conversion(model_directory, output_directory, stopping)
                return output_directory.rename(parent / _DIRECTORY_NAME)
        except OSError:  # another process created it first, or `parent` is read-only
            if directory := find_converted_directory(fallback_directory):
                return directory
    raise ArdorError(f"the model {MULTILINGUAL_MODEL} cannot be written to {fallback_directory}")


def _list_parents(fallback_directory: Path) -> tuple[Path, Path]:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "ardor"), fallback_directory


def _run_conversion(
    model_directory: Path | None, output_directory: Path, stopping: threading.Event
) -> None:
    command = [sys.executable, "-P", "-m", "ardor.search.embedding.multilingual_conversion"]
    command += map(str, filter(None, (output_directory, model_directory)))
    # A gateway's standard input and output carry MCP messages.
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            if stopping.wait(_PROCESS_POLL_SECONDS):
                process.kill()
                raise Unavailable("the registry is shutting down")
        if process.returncode:
            log.seek(0)
            cause = log.read().strip().rpartition("\n")[2] or f"exit status {process.returncode}"
            raise ArdorError(
                f"the model {MULTILINGUAL_MODEL} is unavailable ({cause}), so results for queries "
                "that are not in English are weak. Allow its download, set "
                "search.multilingual_folder to a copy of its files, or set "
                "search.multilingual = false"
            )
