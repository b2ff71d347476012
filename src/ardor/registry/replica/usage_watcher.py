"""Follows the change log for successful calls, and keeps the profiles that ranking reads."""

import threading
import time
from collections.abc import Collection, Sequence
from itertools import batched

from ardor.registry.concurrency import PeriodicTask
from ardor.search.embedding.model import EmbeddingModel
from ardor.search.usage import Success, UsageProfiles, update_profiles
from ardor.store import usage
from ardor.store.changelog import LogPosition, read_changes_since
from ardor.store.database import Database
from ardor.store.embeddings import EmbeddingCache

_POLL_SECONDS = 1
_DECAY_STEP_SECONDS = 6 * 3600
"""Ages are measured from a multiple of this, so that every replica computes the same weights."""
_BATCH_TARGETS = 100


class UsageWatcher:
    """Maintains `profiles`. Each profile is replaced whole, so readers need no lock."""

    def __init__(
        self,
        database: Database,
        model: EmbeddingModel,
        profiles: UsageProfiles,
        stopping: threading.Event,
    ) -> None:
        self._database, self._model, self._stopping = database, model, stopping
        self._profiles = profiles
        self.clock = time.time
        self._position: LogPosition | None = None
        self._basis: tuple[float, bool] | None = None
        """All profiles are rebuilt when the time of decay changes, or the second model arrives."""
        self._lock = threading.Lock()
        self.task = PeriodicTask("reading successes", self.apply_changes, _POLL_SECONDS, stopping)

    def apply_changes(self) -> None:
        """Rebuild the profiles that changed since the last call. Any thread may call it."""
        with self._lock:
            decayed_at = self.clock() // _DECAY_STEP_SECONDS * _DECAY_STEP_SECONDS
            basis = decayed_at, self._model.multilingual is not None
            with self._database.begin_read() as connection:
                position, subjects = read_changes_since(connection, self._position, ["usage"])
                if subjects is None or basis != self._basis:
                    targets = set(usage.list_targets(connection)).union(*self._profiles)
                else:
                    targets = subjects.get("usage", set())
            for batch in batched(targets, _BATCH_TARGETS, strict=False):
                self._rebuild_profiles(batch, decayed_at)
            self._position, self._basis = position, basis

    def _rebuild_profiles(self, targets: Collection[str], decayed_at: float) -> None:
        with self._database.begin_read() as connection:
            rows_by_target = usage.load_successes(connection, targets)
        successes = {
            target: sorted(map(Success._make, rows_by_target[target])) for target in targets
        }
        update_profiles(self._profiles, successes, self._model, self._encode_texts, decayed_at)

    def _encode_texts(self, model: EmbeddingModel, texts: Sequence[str]) -> list[bytes]:
        cache = EmbeddingCache(self._database, model.name, model.encode_texts, self._stopping)
        return list(map(cache.get_or_encode(texts).__getitem__, texts))
