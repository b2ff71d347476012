"""Downloads the multilingual model, and converts it to the files that `multilingual` reads.

    python -m ardor.search.embedding.multilingual_conversion OUTPUT_DIRECTORY [MODEL_DIRECTORY]

This runs once, in a subprocess with a low priority.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from safetensors import safe_open

from ardor.errors import ArdorError
from ardor.search.arrays import INT8_MAX
from ardor.search.embedding import multilingual
from ardor.search.embedding.byte_pairs import build_token_table
from ardor.search.embedding.conversion import build_graph, quantize_rows
from ardor.search.embedding.download import (
    GRAPH_FILE,
    MULTILINGUAL_MODEL,
    PINNED_REVISIONS,
    compute_file_fingerprint,
    find_weights,
    read_model_config,
)
from ardor.search.embedding.encoders import BACKGROUND_NICENESS, lower_thread_priority
from ardor.settings import SearchSettings

_WORD_EMBEDDINGS_TENSOR = "embeddings.tok_embeddings.weight"
_BATCH_ROWS = 4_096


def convert_model(output_directory: Path, model_directory: Path | None = None) -> None:
    """Write the converted files. Raises `ArdorError` unless the source is the pinned revision."""
    settings = SearchSettings(model=MULTILINGUAL_MODEL, model_folder=model_directory)
    directory, weights = find_weights(settings)
    if compute_file_fingerprint(weights, directory / "tokenizer.json") != multilingual.FINGERPRINT:
        raise ArdorError(f"{directory} is not revision {PINNED_REVISIONS[MULTILINGUAL_MODEL]}")
    output_directory.mkdir()
    table = build_token_table(read_model_config(directory / "tokenizer.json")["model"]["vocab"])
    np.save(output_directory / multilingual.TOKEN_TABLE_FILE, table)
    _write_word_embeddings(weights, output_directory / multilingual.WORD_EMBEDDINGS_FILE)
    with safe_open(weights, "numpy") as file:
        names = set(file.keys()) - {_WORD_EMBEDDINGS_TENSOR}
        tensors = {name: file.get_tensor(name) for name in names}
    graph = build_graph(read_model_config(directory / "config.json"), tensors)
    onnx.save(graph, output_directory / GRAPH_FILE)


def _write_word_embeddings(weights: Path, output_path: Path) -> None:
    with safe_open(weights, "numpy") as file, output_path.open("wb") as output:
        embeddings = file.get_slice(_WORD_EMBEDDINGS_TENSOR)
        row_count = embeddings.get_shape()[0]
        for start in range(0, row_count, _BATCH_ROWS):
            batch = embeddings[start : min(start + _BATCH_ROWS, row_count)].astype(np.float32)
            rows = np.empty(len(batch), multilingual.WORD_EMBEDDING_DTYPE)
            rows["values"], rows["scale"] = quantize_rows(batch, INT8_MAX)
            output.write(rows.tobytes())


if __name__ == "__main__":
    lower_thread_priority(BACKGROUND_NICENESS)
    try:
        convert_model(*map(Path, sys.argv[1:]))
    except ArdorError as error:
        sys.exit(str(error.__context__ or error).replace("\n", " "))
