"""The registries under comparison, each started on loopback with its default settings."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from ardor.registry.app import RegistryProcess
from ardor.search.arrays import normalize_vectors, quantize_to_int8
from ardor.search.embedding.model import MultilingualModel, load_model
from ardor.settings import Settings
from ardor.store.embeddings import EmbeddingCache
from benchmarks.datasets import Dataset
from benchmarks.servers import BenchmarkServer, find_free_port, start_server

BENCHMARKS_DIRECTORY = Path(__file__).parent
PROJECT_ROOT = BENCHMARKS_DIRECTORY.parent
ADMIN_TOKEN = secrets.token_urlsafe()
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if not name.startswith("ARD")},
    "ARDOR_OFFLINE": "1",
    "ARDOR_SEARCH__MULTILINGUAL": os.environ.get("ARDOR_SEARCH__MULTILINGUAL", ""),
    "LANCEDB_LOG": "error",  # otherwise the reference logs two warnings per query
}


def install_peer(name: str, requirements: Sequence[str]) -> Path:
    """Return the interpreter of the environment `name`, creating it on first use."""
    directory = PROJECT_ROOT / ".venv-peers" / name
    python = directory / "bin/python"
    if not python.exists():
        print(f"installing {name} into {directory}", file=sys.stderr)
        try:
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", *requirements], check=True)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
    return python


class Contender:
    name: str
    has_index = True
    """True if it stores an index that a restart reuses. Otherwise a search scans all entries."""

    def __init__(self, cache_directory: Path) -> None:
        self.cache_directory = cache_directory

    def start_server(
        self, dataset: Dataset, directory: Path, pinned: bool
    ) -> AbstractContextManager[BenchmarkServer]:
        raise NotImplementedError

    def prepare_directory(self, dataset: Dataset) -> Path:
        """Return a data directory in which `dataset` is ingested. It is cached between runs."""
        directory = self.cache_directory / self.name / f"{dataset.cache_key}-{self._cache_version}"
        if not (directory / "prepared").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            if self.has_index:
                print(f"preparing {dataset.name} for {self.name}", file=sys.stderr)
                self._ingest_dataset(dataset, directory)
            (directory / "prepared").touch()
        return directory

    def serve_dataset(
        self, dataset: Dataset, *, pinned: bool = True
    ) -> AbstractContextManager[BenchmarkServer]:
        return self.start_server(dataset, self.prepare_directory(dataset), pinned)

    def _ingest_dataset(self, dataset: Dataset, directory: Path) -> None:
        with self.start_server(dataset, directory, pinned=False):
            pass

    @cached_property
    def _cache_version(self) -> str:
        """Changes when previously prepared directories become unusable."""
        return "1"


class ArdorContender(Contender):
    """Ardor with its defaults, the audit log and the example policy's ten rules."""

    name = "ardor"

    def start_server(
        self, dataset: Dataset, directory: Path, pinned: bool
    ) -> AbstractContextManager[BenchmarkServer]:
        sources = [str(source.catalog) for source in (dataset, *dataset.extra_datasets)]
        return self.start_with_settings(
            directory, f"sources = {json.dumps(sources)}", pinned=pinned
        )

    @contextmanager
    def start_with_settings(
        self, directory: Path, settings: str, *, pinned: bool, policy: bool = True
    ) -> Iterator[BenchmarkServer]:
        if policy:
            rules = (PROJECT_ROOT / "examples/policy.toml").read_text()
            (directory / "policy.toml").write_text(rules.replace('".acme.example"', '".example"'))
            settings += '\n[governance]\npolicy_file = "policy.toml"\n'
        (directory / "ardor.toml").write_text(settings)
        port = find_free_port()
        command = [sys.executable, "-m", "ardor", "serve", "--port", port]
        command += ["--config", directory / "ardor.toml", "--data", directory / "data"]
        env = {**ENVIRONMENT, "ARDOR_ADMIN_TOKEN": ADMIN_TOKEN}
        with start_server(command, port, "/readyz", env, directory / "log", pinned) as server:
            server.wait_for_encoding(ADMIN_TOKEN)
            yield server

    @contextmanager
    def copy_prepared_directory(self, dataset: Dataset) -> Iterator[Path]:
        """Yield a temporary copy of the prepared directory for `dataset`."""
        with tempfile.TemporaryDirectory(dir=self.cache_directory) as directory:
            shutil.copytree(self.prepare_directory(dataset), directory, dirs_exist_ok=True)
            yield Path(directory)

    def _ingest_dataset(self, dataset: Dataset, directory: Path) -> None:
        for source in (dataset, *dataset.extra_datasets):
            if source.base:
                self._store_synthetic_embeddings(source, source.base, directory)
        super()._ingest_dataset(dataset, directory)

    def _store_synthetic_embeddings(self, dataset: Dataset, base: Dataset, directory: Path) -> None:
        """Store the mean of its parents' embeddings for each synthetic entry, to skip encoding."""
        with open_registry_process(self.prepare_directory(base)) as process:
            texts = [process.model.get_passage_texts(entry, ())[0] for entry in base.entries]
            stored_embeddings = process.embedding_cache.get_or_encode(texts)
        base_embeddings = normalize_vectors(
            np.array(
                [np.frombuffer(stored_embeddings[text], np.int8) for text in texts], np.float32
            )
        )
        vectors = quantize_to_int8(
            base_embeddings[np.array(json.loads(dataset.parents_file.read_text()))].sum(axis=1)
        )
        with open_registry_process(directory) as process:
            texts = [process.model.get_passage_texts(entry, ())[0] for entry in dataset.entries]
            embeddings_by_text = dict(zip(texts, vectors, strict=True))

            def get_embeddings(batch: Sequence[str]) -> list[bytes]:
                return [embeddings_by_text[text].tobytes() for text in batch]

            # The second model's copies are placeholders: they take its memory and time.
            for name in (process.model.name, MultilingualModel.NAME):
                cache = EmbeddingCache(process.database, name, get_embeddings, process.stopping)
                cache.get_or_encode(embeddings_by_text)

    @cached_property
    def _cache_version(self) -> str:
        sample = {"displayName": "a/bC_d", "description": "E f.", "tags": ["g-h", "i"]}
        with closing(load_model(Settings().search)) as model:
            encoding = repr(
                (model.name, MultilingualModel.NAME, model.get_passage_texts(sample, ()))
            )
        inputs = [encoding.encode(), (PROJECT_ROOT / "src/ardor/store/tables.py").read_bytes()]
        return hashlib.sha256(b"".join(inputs)).hexdigest()[:8]


def open_registry_process(directory: Path) -> RegistryProcess:
    """Open the store and model of a prepared `directory`, without starting a server."""
    return RegistryProcess(Settings(data=directory / "data"))


class ThirdPartyContender(Contender):
    """A third-party registry, installed in a separate virtual environment."""

    requirements: tuple[str, ...]
    ready_path = "/openapi.json"

    def build_arguments(self, dataset: Dataset, directory: Path, port: int) -> list[object]:
        raise NotImplementedError

    def start_server(
        self, dataset: Dataset, directory: Path, pinned: bool
    ) -> AbstractContextManager[BenchmarkServer]:
        port = find_free_port()
        command = [self._python, "-P", *self.build_arguments(dataset, directory, port)]
        return start_server(command, port, self.ready_path, ENVIRONMENT, directory / "log", pinned)

    @cached_property
    def _python(self) -> Path:
        return install_peer(self.name, self.requirements)


class ReferenceContender(ThirdPartyContender):
    name = "reference"
    requirements = (
        *("lancedb==0.42.1", "fastapi", "uvicorn[standard]"),
        *("onnxruntime", "tokenizers>=1,<2", "huggingface-hub"),
    )

    def build_arguments(self, dataset: Dataset, directory: Path, port: int) -> list[object]:
        blend_options = (
            ["--blend", self.prepare_directory(dataset.base), dataset.parents_file]
            if dataset.base
            else []
        )
        return [
            BENCHMARKS_DIRECTORY / "reference.py",
            dataset.catalog,
            directory,
            port,
            *blend_options,
        ]


class AgenticArdKitContender(ThirdPartyContender):
    name = "agentic-ard-kit"
    requirements = ("agentic-ard-kit==0.23.1",)
    has_index = False
    ready_path = "/health"

    def build_arguments(self, dataset: Dataset, directory: Path, port: int) -> list[object]:
        options = ["--catalog", dataset.catalog, "--host=127.0.0.1", "--port", port]
        return ["-m", "ard_kit.registry", *options]


class ArdkitContender(ThirdPartyContender):
    name = "ardkit-ai"
    requirements = ("ardkit-ai[fastapi]==0.1.0", "uvicorn")
    has_index = False

    def build_arguments(self, dataset: Dataset, directory: Path, port: int) -> list[object]:
        return [BENCHMARKS_DIRECTORY / "ardkit_app.py", dataset.catalog, port]


CONTENDERS = {
    contender.name: contender
    for contender in (ArdorContender, ReferenceContender, AgenticArdKitContender, ArdkitContender)
}
