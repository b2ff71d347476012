"""Locating a model's files in a directory, in the Hugging Face cache or on the Hub."""

import glob
import hashlib
import json
import mmap
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ardor.errors import ArdorError, InvalidArgument
from ardor.settings import DEFAULT_MODEL, SearchSettings

SAFETENSORS_FILE = "model.safetensors"
GRAPH_FILE = "graph.onnx"
TOKEN_EMBEDDINGS_FILE = "tokens.npy"
MASKED_ATTENTION_BIAS = -1e4
CONVERSION_FORMAT = 3
"""Increment this whenever `conversion` would write different files."""

MULTILINGUAL_MODEL = "ibm-granite/granite-embedding-97m-multilingual-r2"
PINNED_REVISIONS = {
    DEFAULT_MODEL: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_MODEL: "d0638e6c9b1f30388df3fd3187951b547c422883",
}
"""The commit to download, by model name. Any other model follows its main branch."""

_MAX_HUB_TIMEOUT_SECONDS = 3600
_FINGERPRINT_HEX_DIGITS = 16
_CONFIG_FILES = ["config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json"]
_PUBLISHED_GRAPH_FILES = [
    "onnx/model_quantized.onnx",
    "model_quantized.onnx",
    "onnx/model.onnx",
    "model.onnx",
]
_EXTERNAL_DATA_PATTERN = re.compile(rb"\n\x08location\x12([\x01-\x7f])")
"""The serialized key `location` of a tensor's external data, and the length of its value."""
_DOWNLOAD_ERROR_HINT = (
    "Connect once so that it can be downloaded, set search.model_folder to a copy of its files, "
    "or set search.keyword_only = true to search without a model"
)


def find_weights(settings: SearchSettings) -> tuple[Path, Path]:
    """Return the model's directory and weights file, downloading them only if necessary.

    Raises `InvalidArgument` if ONNX cannot run the model, and `ArdorError` if a download fails.
    """
    local_path = settings.model_folder or Path(os.path.expanduser(settings.model))  # noqa: PTH111
    if settings.model_folder or local_path.is_dir() or settings.model.startswith(("/", ".", "~")):
        directory: Path | None = local_path
    else:
        directory = _find_cached_directory(settings.model)
        if not (directory and _find_weights_file(directory)) or _list_missing_files(directory):
            directory = _download_model(settings.model)
    if directory and (missing_names := _list_missing_files(directory)):
        raise InvalidArgument(f"{directory} lacks {missing_names[0]!r}, which its ONNX graph needs")
    if directory and (weights := _find_weights_file(directory)):
        return directory, weights
    raise InvalidArgument(
        f"{directory} is not an ONNX-compatible model: it needs tokenizer.json, and either "
        f"onnx/model.onnx or the config.json and {SAFETENSORS_FILE} of a BERT, RoBERTa or "
        'ModernBERT. For other models, set search.runtime = "sentence-transformers"'
    )


def list_external_data(weights: Path) -> list[Path]:
    """Return the files in which the ONNX graph `weights` stores tensors, as a large model does.

    It scans the serialized graph, because a server never loads `onnx`.
    """
    if weights.name == SAFETENSORS_FILE or not weights.stat().st_size:
        return []
    with weights.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as graph:
        locations = {
            Path(os.fsdecode(graph[match.end() : match.end() + ord(match[1])]))
            for match in _EXTERNAL_DATA_PATTERN.finditer(graph)
        }
    if any(location.is_absolute() or ".." in location.parts for location in locations):
        raise InvalidArgument(f"{weights} refers to external data outside its directory")
    return sorted(weights.parent / location for location in locations)


def configure_hub_client() -> None:
    """Cap the Hub client's timeouts, and turn its progress bars off unless stderr is a terminal."""
    from huggingface_hub import constants
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The environment overrides any timeout argument, and epoll overflows above 24 days.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), _MAX_HUB_TIMEOUT_SECONDS))
    if not sys.stderr.isatty():
        disable_progress_bars()


def format_cause(error: BaseException) -> str:
    """Return the type and message of `error`, or of the error that it wraps, on one line."""
    cause = error.__cause__ or error
    return " ".join(f"{type(cause).__name__}: {cause}".split())


def read_model_config(path: Path) -> Any:
    """Parse the JSON file at `path`, or return an empty dict if it does not exist."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InvalidArgument(f"{path} is not valid JSON: {error}") from None


def compute_file_fingerprint(*files: Path) -> str:
    """Return a truncated SHA-256 digest of the concatenated `files`."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()[:_FINGERPRINT_HEX_DIGITS]


def get_prepared_directory(
    directory: Path, weights: Path, fingerprint: str, fallback_directory: Path
) -> Path:
    """Return the directory of the files converted from `weights`, creating it on first use.

    It is stored beside the Hub's cache, or under `fallback_directory` if that is read-only.
    """
    from huggingface_hub.constants import HF_ASSETS_CACHE

    output_directory = Path(HF_ASSETS_CACHE, "ardor", f"{fingerprint}-{CONVERSION_FORMAT}")
    try:
        if not output_directory.is_dir():
            output_directory.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
                converted = _run_conversion(directory, weights, Path(temporary_directory, "model"))
                converted.rename(output_directory)
    except OSError:  # another process created it first, or the cache is read-only
        if not output_directory.is_dir():
            return _run_conversion(directory, weights, fallback_directory / "model")
    return output_directory


def _run_conversion(directory: Path, weights: Path, output_directory: Path) -> Path:
    output_directory.mkdir()
    command = [sys.executable, "-P", "-m", "ardor.search.embedding.conversion"]
    command += map(str, (directory, weights, output_directory))
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise ArdorError(f"{weights} cannot be read; delete it and download it again ({cause})")
    return output_directory


def _list_weights_files(directory: Path) -> list[str]:
    """Return the names of the files that can provide the weights, in order of preference."""
    config = read_model_config(directory / "config.json")
    activation = config.get("hidden_activation", config.get("hidden_act"))
    if config.get("model_type") in {"bert", "roberta", "xlm-roberta"}:
        is_convertible = config.get("position_embedding_type", "absolute") == "absolute"
    else:
        is_convertible = config.get("model_type") == "modernbert" and "global_rope_theta" in config
    if is_convertible and activation in {"gelu", "silu"}:
        return [SAFETENSORS_FILE, *_PUBLISHED_GRAPH_FILES]
    return _PUBLISHED_GRAPH_FILES


def _find_weights_file(directory: Path) -> Path | None:
    if not (directory / "tokenizer.json").is_file():
        return None
    paths = (directory / name for name in _list_weights_files(directory))
    return next(filter(Path.is_file, paths), None)


def _list_missing_files(directory: Path) -> list[str]:
    """Return the absent external data files of the model in `directory`, relative to it."""
    weights = _find_weights_file(directory)
    paths = list_external_data(weights) if weights else []
    return [path.relative_to(directory).as_posix() for path in paths if not path.is_file()]


def _find_cached_directory(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(name, "tokenizer.json", revision=PINNED_REVISIONS.get(name))
    except ValueError:
        raise InvalidArgument(
            f"search.model: {name!r} is neither a directory nor a valid model name"
        ) from None
    return Path(path).parent if isinstance(path, str) else None


def _download_model(name: str) -> Path:
    from huggingface_hub import snapshot_download

    configure_hub_client()
    download_files = partial(snapshot_download, name, revision=PINNED_REVISIONS.get(name))
    try:
        directory = Path(download_files(allow_patterns=_CONFIG_FILES))
        for weights in _list_weights_files(directory):
            if not _find_weights_file(directory):
                download_files(allow_patterns=[weights])
        if missing_names := _list_missing_files(directory):
            download_files(allow_patterns=[*map(glob.escape, missing_names)])
    except Exception as error:  # the Hub's client does not wrap transport errors
        raise ArdorError(
            f"the model {name} could not be downloaded ({format_cause(error)}). "
            + _DOWNLOAD_ERROR_HINT
        ) from None
    return directory
