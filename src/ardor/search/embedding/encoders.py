"""The interface of a model runtime, and its in-process ONNX implementation."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import numpy as np
import tokenizers

from ardor.errors import ArdorError, InvalidArgument
from ardor.search.arrays import Array, normalize_vectors
from ardor.search.embedding.download import (
    GRAPH_FILE,
    MASKED_ATTENTION_BIAS,
    SAFETENSORS_FILE,
    TOKEN_EMBEDDINGS_FILE,
    compute_file_fingerprint,
    find_weights,
    get_prepared_directory,
    list_external_data,
    read_model_config,
)
from ardor.search.embedding.vocabulary import TokenEmbeddings
from ardor.settings import MAX_TOKENS, SearchSettings

BACKGROUND_NICENESS = 10
"""The niceness of work that no request and no readiness check waits for."""

_EMBEDDING_FORMAT = 1
"""Increment this whenever a passage would get a different embedding."""
_DEFAULT_MODEL_FINGERPRINT = "99f704468154fc61"
_SHORT_QUERY_TOKENS = 9
_MAX_FAST_MODEL_LAYERS = 6
_DEFAULT_LAYER_COUNT = 12
_DEFAULT_POSITION_COUNT = 512
_ONNX_ERROR_LOG_LEVEL = 3


class Encoder(ABC):
    """Converts texts to unit vectors. Implementations are thread-safe."""

    name: str
    """Differs between encoders whose embeddings differ."""
    is_slow = True
    """True if queries should be embedded outside the event loop."""
    prefers_batches = True
    """True if one call with many texts is faster than one text per thread."""
    is_english_only = False
    """True if the model is known to read no other language."""
    token_embeddings: TokenEmbeddings | None = None

    @abstractmethod
    def embed_texts(self, texts: Sequence[str]) -> Array:
        """Return one unit vector for each of `texts`."""

    def embed_queries(self, texts: Sequence[str]) -> Array:
        """Return `embed_texts(texts)`, or a faster approximation, while a caller waits."""
        return self.embed_texts(texts)

    def close(self) -> None:  # noqa: B027
        """Release the encoder's threads and connections, if it has any."""


class OnnxEncoder(Encoder):
    """Embeds each text alone on one thread, so no embedding depends on padding or a batch."""

    prefers_batches = False

    def __init__(self, settings: SearchSettings) -> None:
        if tokenizers.__version__.startswith("0."):
            raise ArdorError(
                f'search.runtime = "onnx" needs tokenizers 1, and {tokenizers.__version__} is '
                "installed. Upgrade it or, with the `sentence-transformers` extra, which requires "
                'that version, set search.runtime = "sentence-transformers"'
            )
        directory, weights = find_weights(settings)
        config = read_model_config(directory / "config.json")
        pooling = _read_pooling_mode(directory, settings)
        fingerprint = compute_file_fingerprint(
            weights, *list_external_data(weights), directory / "tokenizer.json"
        )
        self.name = f"onnx{_EMBEDDING_FORMAT}:{fingerprint}:{pooling}"
        self.is_english_only = fingerprint == _DEFAULT_MODEL_FINGERPRINT
        self.is_slow = (
            config.get("num_hidden_layers", _DEFAULT_LAYER_COUNT) > _MAX_FAST_MODEL_LAYERS
        )
        self._uses_cls_pooling = pooling == "cls"
        self._is_converted = weights.name == SAFETENSORS_FILE
        position_count = config.get("max_position_embeddings", _DEFAULT_POSITION_COUNT)
        self._truncation = tokenizers.Truncation(min(MAX_TOKENS, position_count - 2))
        with TemporaryDirectory() as fallback:
            prepared = get_prepared_directory(directory, weights, fingerprint, Path(fallback))
            try:
                tokenizer = tokenizers.Tokenizer.from_file(directory / "tokenizer.json")
                tokenizer.padding = tokenizer.truncation = None
                self._tokenizer = tokenizer.compile()
                embeddings = np.load(prepared / TOKEN_EMBEDDINGS_FILE)
                self.token_embeddings = TokenEmbeddings(self._tokenizer, embeddings)
                graph = prepared / GRAPH_FILE if self._is_converted else weights
                self._session = open_session(graph, is_converted=self._is_converted)
            except Exception as error:  # neither library has a base class for its errors
                raise ArdorError(
                    f"a model file in {directory} or {prepared} is corrupt ({error}); "
                    "delete the file's directory and download the model again"
                ) from None
        self._input_names = [argument.name for argument in self._session.get_inputs()]
        self._output_names = [self._session.get_outputs()[0].name]

    @override
    def embed_texts(self, texts: Sequence[str]) -> Array:
        return normalize_vectors(np.array([self._embed_text(text) for text in texts]))

    @override
    def embed_queries(self, texts: Sequence[str]) -> Array:
        """Embed all `texts` in one pass if the model is small, with two approximations.

        Tokens are pooled before the last feed-forward layer, and each text's closing token, which
        takes a tenth of the time, is omitted. A short query has too few tokens to tolerate either
        approximation, and gains little from them.
        """
        if self.is_slow or self._uses_cls_pooling or not self._is_converted:
            return self.embed_texts(texts)
        sequences = [self._tokenize_text(text) for text in texts]
        if sum(map(len, sequences)) <= _SHORT_QUERY_TOKENS:
            return self.embed_texts(texts)
        sequences = [ids[:-1] or ids for ids in sequences]
        sizes = np.array([len(ids) for ids in sequences])
        text_indexes = np.arange(len(sequences)).repeat(sizes)
        is_cross_text = text_indexes != text_indexes[:, None]
        is_in_text = text_indexes == np.arange(len(sequences))[:, None]
        inputs = {
            "ids": np.array([[*chain(*sequences)]]),
            "positions": np.array([[index for ids in sequences for index in range(len(ids))]]),
            "attention_bias": is_cross_text[None, None] * np.float32(MASKED_ATTENTION_BIAS),
            "pooling_weights": (is_in_text / sizes[:, None]).astype(np.float32),
        }
        return normalize_vectors(self._session.run(self._output_names, inputs)[0][0])

    def _tokenize_text(self, text: str) -> list[int]:
        """Return the model's input ids for `text`, with special tokens, truncated."""
        return self._tokenizer.encode(text, truncation=self._truncation).ids

    def _embed_text(self, text: str) -> Array:
        """Return the pooled embedding of `text`, not normalized."""
        ids = np.array([self._tokenize_text(text)])
        if self._is_converted:
            output_count = 1 if self._uses_cls_pooling else ids.size
            inputs = {"ids": ids, **build_graph_inputs(ids.size, output_count)}
        else:
            mask, positions = np.ones_like(ids), np.arange(ids.size)[None]
            standard_inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            inputs = {name: standard_inputs.get(name, ids * 0) for name in self._input_names}
        states = np.atleast_2d(self._session.run(self._output_names, inputs)[0][0])
        embedding: Array = states[0] if self._uses_cls_pooling else states.sum(axis=0)
        return embedding


def open_session(graph: Path, *, is_converted: bool) -> Any:
    """Return a single-threaded ONNX Runtime session for `graph`."""
    onnxruntime = import_module("onnxruntime")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # would retain an allocation plan per input length
    options.enable_cpu_mem_arena = False  # would retain the memory of the longest input
    options.log_severity_level = _ONNX_ERROR_LOG_LEVEL
    if is_converted:  # already fused, and the runtime's fusions are slower
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def build_graph_inputs(token_count: int, output_count: int) -> dict[str, Array]:
    """Return a converted graph's inputs, except the words, for the first tokens of one text."""
    return {
        "positions": np.arange(token_count)[None],
        "attention_bias": np.zeros((1, 1, token_count, token_count), np.float32),
        "pooling_weights": np.eye(output_count, token_count, dtype=np.float32),
    }


def lower_thread_priority(niceness: int) -> None:
    """Give queries priority over this thread. Only Linux has per-thread priorities."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(niceness)


def _read_pooling_mode(directory: Path, settings: SearchSettings) -> str:
    """Return "mean" or "cls". Raise `InvalidArgument` for any other pooling or a dense layer."""
    config = read_model_config(directory / "1_Pooling/config.json")
    enabled_keys = (key for key, value in config.items() if value is True and "mode" in key)
    modes = [key.removeprefix("pooling_mode_").partition("_")[0] for key in enabled_keys]
    mode = settings.pooling or config.get("pooling_mode") or "+".join(modes) or "mean"
    modules = read_model_config(directory / "modules.json")
    if mode not in ("mean", "cls") or any("Dense" in module.get("type", "") for module in modules):
        raise InvalidArgument(f'{settings.model} needs search.runtime = "sentence-transformers"')
    return str(mode)
