"""Converts a transformer's published weights to an int8 ONNX graph and token embeddings.

    python -m ardor.search.embedding.conversion MODEL_DIRECTORY WEIGHTS OUTPUT_DIRECTORY

This runs once per model in a subprocess, so that a server never loads `onnx` or the full-precision
weights. The graph takes concatenated, unpadded texts:

    ids              [1, tokens]
    positions        [1, tokens]
    attention_bias   [1, 1, tokens, tokens]  added to attention scores to isolate the texts
    pooling_weights  [n, tokens]             each row is a weighted combination of tokens

Its output is `states` [1, n, dimensions]. The end of the last layer is computed only for the `n`
combinations. If the weights lack word embeddings, the graph takes `embeddings` instead of `ids`.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data
from safetensors.numpy import load_file

from ardor.search.arrays import INT8_MAX, Array, normalize_vectors
from ardor.search.embedding.download import (
    GRAPH_FILE,
    MASKED_ATTENTION_BIAS,
    SAFETENSORS_FILE,
    TOKEN_EMBEDDINGS_FILE,
    read_model_config,
)
from ardor.search.embedding.vocabulary import TOKEN_EMBEDDING_NORM
from ardor.settings import MAX_TOKENS

_MICROSOFT_OPERATORS = {
    "DynamicQuantizeMatMul",
    "MultiHeadAttention",
    "RotaryEmbedding",
    "FastGelu",
    "QuickGelu",
}
_MAX_QUANTIZED_WEIGHT = 63  # 7 bits: with 8, the sums overflow on x86 processors that lack VNNI
_TOKEN_DIMENSIONS = 128


class _GraphBuilder:
    """Accumulates ONNX nodes and constants. Each `add_` method returns its output's name."""

    def __init__(self, config: dict[str, Any], tensors: dict[str, Array]) -> None:
        self.config = config
        self.weights = {
            name.removeprefix(self.config["model_type"] + "."): _to_float32(tensor)
            for name, tensor in tensors.items()
        }
        self.word_input: tuple[str, int, list[int | str]]
        self.word_input = "ids", TensorProto.INT64, [1, "tokens"]
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_multi_output_node(
        self, output_count: int, operator: str, *inputs: str | Array, **attributes: Any
    ) -> list[str]:
        """Add a node with `output_count` outputs. An empty string omits an optional input."""
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs = inputs[:-1]
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        outputs = [f"{operator}{len(self.nodes)}.{index}" for index in range(output_count)]
        domain = "com.microsoft" if operator in _MICROSOFT_OPERATORS else ""
        self.nodes.append(helper.make_node(operator, names, outputs, domain=domain, **attributes))
        return outputs

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        return self.add_multi_output_node(1, operator, *inputs, **attributes)[0]

    def add_embedding(self, layer: str) -> str:
        if f"{layer}.weight" not in self.weights:
            self.word_input = "embeddings", TensorProto.FLOAT, [1, "tokens", "dimensions"]
            return "embeddings"
        table, scales = quantize_rows(self.weights[f"{layer}.weight"], INT8_MAX)
        rows = self.add_node("Cast", self.add_node("Gather", table, "ids"), to=TensorProto.FLOAT)
        return self.add_node("Mul", rows, self.add_node("Gather", scales[:, None], "ids"))

    def add_linear(self, states: str, *layers: str) -> str:
        """Add one quantized multiplication that concatenates the outputs of `layers`."""
        weights = np.concatenate([self.weights[f"{layer}.weight"] for layer in layers])
        matrix, scales = quantize_rows(weights, _MAX_QUANTIZED_WEIGHT)
        bias_names = (f"{layer}.bias" for layer in layers)
        biases = [self.weights[name] for name in bias_names if name in self.weights]
        bias = np.concatenate(biases) if biases else ""
        return self.add_node("DynamicQuantizeMatMul", states, matrix.T, scales, "", bias)

    def add_layer_norm(self, states: str, layer: str) -> str:
        epsilon = self.config.get("norm_eps", self.config.get("layer_norm_eps"))
        gain, bias = self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias", "")
        return self.add_node("LayerNormalization", states, gain, bias, epsilon=epsilon)

    def add_split(self, states: str, output_count: int) -> list[str]:
        return self.add_multi_output_node(
            output_count, "Split", states, axis=-1, num_outputs=output_count
        )

    def add_attention(self, query: str, key: str, value: str, bias: str = "attention_bias") -> str:
        head_count = self.config["num_attention_heads"]
        return self.add_node(
            "MultiHeadAttention", query, key, value, "", "", bias, num_heads=head_count
        )

    def add_activation(self, states: str, activation: str) -> str:
        if activation == "silu":
            return self.add_node("QuickGelu", states, alpha=1.0)
        return self.add_node("FastGelu", states)

    def add_pooling(self, states: str) -> str:
        return self.add_node("MatMul", "pooling_weights", states)

    def _add_constant(self, array: Array) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def quantize_rows(rows: Array, max_value: int) -> tuple[Array, Array]:
    scales = np.maximum(np.abs(rows).max(axis=1), 1e-12) / max_value
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def _add_bert_layers(graph: _GraphBuilder) -> str:
    config, weights = graph.config, graph.weights
    first_position = 0 if config["model_type"] == "bert" else config["pad_token_id"] + 1
    position_embeddings = weights["embeddings.position_embeddings.weight"][first_position:]
    position_embeddings = (
        position_embeddings + weights["embeddings.token_type_embeddings.weight"][0]
    )
    states = graph.add_embedding("embeddings.word_embeddings")
    states = graph.add_node(
        "Add", states, graph.add_node("Gather", position_embeddings, "positions")
    )
    states = graph.add_layer_norm(states, "embeddings.LayerNorm")
    for layer_index in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{layer_index}"
        names = (f"{layer}.attention.self.{name}" for name in ("query", "key", "value"))
        query, key, value = graph.add_split(graph.add_linear(states, *names), 3)
        context = graph.add_attention(query, key, value)
        states = graph.add_node(
            "Add", states, graph.add_linear(context, f"{layer}.attention.output.dense")
        )
        states = graph.add_layer_norm(states, f"{layer}.attention.output.LayerNorm")
        if layer_index == config["num_hidden_layers"] - 1:
            states = graph.add_pooling(states)
        hidden = graph.add_linear(states, f"{layer}.intermediate.dense")
        hidden = graph.add_activation(hidden, config["hidden_act"])
        states = graph.add_node("Add", states, graph.add_linear(hidden, f"{layer}.output.dense"))
        states = graph.add_layer_norm(states, f"{layer}.output.LayerNorm")
    return states


def _add_modern_bert_layers(graph: _GraphBuilder) -> str:
    config = graph.config
    transposed_positions = graph.add_node("Transpose", "positions")
    distances = graph.add_node("Abs", graph.add_node("Sub", "positions", transposed_positions))
    is_in_window = graph.add_node(
        "LessOrEqual", distances, np.array(config["local_attention"] // 2)
    )
    biases = {
        "global": "attention_bias",
        "local": graph.add_node(
            "Where", is_in_window, "attention_bias", _to_float32(MASKED_ATTENTION_BIAS)
        ),
    }
    states = graph.add_layer_norm(
        graph.add_embedding("embeddings.tok_embeddings"), "embeddings.norm"
    )
    for layer_index in range(config["num_hidden_layers"]):
        layer = f"layers.{layer_index}"
        scope = "local" if layer_index % config["global_attn_every_n_layers"] else "global"
        normalized = graph.add_layer_norm(states, f"{layer}.attn_norm") if layer_index else states
        query, key, value = graph.add_split(graph.add_linear(normalized, f"{layer}.attn.Wqkv"), 3)
        query, key = (
            _add_rotary_embedding(graph, tensor, config[f"{scope}_rope_theta"])
            for tensor in (query, key)
        )
        context = graph.add_attention(query, key, value, biases[scope])
        if layer_index == config["num_hidden_layers"] - 1:
            states, context = graph.add_pooling(states), graph.add_pooling(context)
        states = graph.add_node("Add", states, graph.add_linear(context, f"{layer}.attn.Wo"))
        normalized = graph.add_layer_norm(states, f"{layer}.mlp_norm")
        hidden, gate = graph.add_split(graph.add_linear(normalized, f"{layer}.mlp.Wi"), 2)
        hidden = graph.add_node(
            "Mul", graph.add_activation(hidden, config["hidden_activation"]), gate
        )
        states = graph.add_node("Add", states, graph.add_linear(hidden, f"{layer}.mlp.Wo"))
    return graph.add_layer_norm(states, "final_norm")


def _add_rotary_embedding(graph: _GraphBuilder, states: str, theta: float) -> str:
    head_size = graph.config["hidden_size"] // graph.config["num_attention_heads"]
    angles = np.outer(np.arange(MAX_TOKENS), theta ** -(np.arange(0, head_size, 2) / head_size))
    tables = _to_float32(np.cos(angles)), _to_float32(np.sin(angles))
    return graph.add_node("RotaryEmbedding", states, "positions", *tables)


def _to_float32(value: Any) -> Array:
    return np.asarray(value, np.float32)


def build_graph(config: dict[str, Any], tensors: dict[str, Array]) -> onnx.ModelProto:
    """Build the encoder graph of a BERT, RoBERTa or ModernBERT from its `config` and `tensors`."""
    graph = _GraphBuilder(config, tensors)
    states = (
        _add_modern_bert_layers if graph.config["model_type"] == "modernbert" else _add_bert_layers
    )(graph)
    graph.nodes.append(helper.make_node("Identity", [states], ["states"]))
    make_value_info = helper.make_tensor_value_info
    inputs = [
        make_value_info(*graph.word_input),
        make_value_info("positions", TensorProto.INT64, [1, "tokens"]),
        make_value_info("attention_bias", TensorProto.FLOAT, [1, 1, "tokens", "tokens"]),
        make_value_info("pooling_weights", TensorProto.FLOAT, ["n", "tokens"]),
    ]
    outputs = [make_value_info("states", TensorProto.FLOAT, None)]
    body = helper.make_graph(graph.nodes, "encoder", inputs, outputs, graph.constants)
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(body, opset_imports=opsets, ir_version=9)


def convert_model(model_directory: Path, weights: Path, output_directory: Path) -> None:
    """Write the token embeddings and, unless `weights` is an ONNX file, the graph."""
    if weights.name == SAFETENSORS_FILE:
        tensors = load_file(weights)
        onnx.save(
            build_graph(read_model_config(model_directory / "config.json"), tensors),
            output_directory / GRAPH_FILE,
        )
        embeddings = max((tensor for tensor in tensors.values() if tensor.ndim == 2), key=len)
    else:
        embeddings = _read_token_embeddings(weights)
    np.save(
        output_directory / TOKEN_EMBEDDINGS_FILE, _reduce_dimensions(embeddings.astype(np.float32))
    )


def _read_token_embeddings(graph_file: Path) -> Array:
    """Return the matrix with the most rows in `graph_file`, and read no other external data."""
    initializers = onnx.load(graph_file, load_external_data=False).graph.initializer
    matrices = (tensor for tensor in initializers if len(tensor.dims) == 2)
    tensor = max(matrices, key=lambda matrix: matrix.dims[0])
    if uses_external_data(tensor):  # `onnx` refuses the symbolic links in the Hub's cache
        data_info = ExternalDataInfo(tensor)
        with (graph_file.parent / data_info.location).open("rb") as file:
            file.seek(data_info.offset or 0)
            tensor.raw_data = file.read(data_info.length or -1)
        tensor.data_location = TensorProto.DEFAULT
    return numpy_helper.to_array(tensor)


def _reduce_dimensions(embeddings: Array) -> Array:
    """Project `embeddings` onto their principal components, normalized and in int8."""
    centered = normalize_vectors(embeddings - embeddings.mean(axis=0))
    components = np.linalg.eigh(centered.T @ centered).eigenvectors[:, -_TOKEN_DIMENSIONS:]
    reduced: Array = (
        np.rint(normalize_vectors(centered @ components) * TOKEN_EMBEDDING_NORM)
        .clip(-INT8_MAX, INT8_MAX)
        .astype(np.int8)
    )
    return reduced


if __name__ == "__main__":
    convert_model(*map(Path, sys.argv[1:]))
