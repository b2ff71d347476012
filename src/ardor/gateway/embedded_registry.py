"""Runs a registry on loopback inside the gateway's process. It requires the `server` extra."""

import secrets
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING

from ardor.errors import Unavailable
from ardor.net.listener import bind_socket
from ardor.policy.authorization import ADMIN
from ardor.settings import ServerSettings, Settings

if TYPE_CHECKING:
    from ardor.registry.app import Registry

_POLL_SECONDS = 0.02
_STOP_TIMEOUT_SECONDS = 5


class EmbeddedRegistry:
    """Serves the catalog file at `catalog_path` and the sources of `settings`, in a thread.

    `url` accepts connections at once, and answers them once `ready` has a result. Every local
    user can reach it, so a request needs `token` or one that the operator has issued.
    """

    def __init__(self, settings: Settings, catalog_path: Path) -> None:
        self._listener = bind_socket("127.0.0.1", 0)
        port = self._listener.getsockname()[1]
        server = ServerSettings(port=port, public=False, requests_per_minute=0)
        self._settings = settings.model_copy(update={"server": server})
        self._location = str(catalog_path)
        self._registry: Registry
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_registry, daemon=True)
        self.url = f"http://127.0.0.1:{port}"
        self.token = secrets.token_urlsafe()
        self.ready = Future[None]()
        self.ready.set_running_or_notify_cancel()  # A waiter's cancellation must not cancel it.
        self._thread.start()

    def reload_catalog(self) -> None:
        """Block until the current content of the catalog file is searchable."""
        from ardor.registry.services.requests import Decide

        (source,) = self._registry.source_service.refresh_sources(ADMIN, [self._location])
        reviews = self._registry.review_service
        source_id = source.id
        # The file has only tools that passed screening, or that a person accepted in spite of it.
        approvals = [
            Decide(identifier=item.identifier, content=item.content, approve=True)
            for item in reviews.list_queue(ADMIN).items
            if item.source_id == source_id
        ]
        if approvals:
            reviews.record_decisions(ADMIN, approvals)

    def close(self) -> None:
        """Stop serving and flush the audit trail. A model download is abandoned."""
        self._stop_event.set()
        self._thread.join(_STOP_TIMEOUT_SECONDS if self.ready.done() else 0)

    def _run_registry(self) -> None:
        try:
            with self._listener:
                self._serve_until_stopped()
        except Exception as error:
            if self.ready.done():
                raise
            self.ready.set_exception(Unavailable(f"the private index cannot start: {error}"))

    def _serve_until_stopped(self) -> None:
        from ardor.registry.app import Registry
        from ardor.server.process import create_server

        self._registry = Registry(self._settings, [self._location], gateway_token=self.token)
        server = create_server(self._registry)
        thread = threading.Thread(target=server.run, args=([self._listener],), daemon=True)
        with self._registry:
            thread.start()
            while not (self._registry.is_ready() or self._stop_event.wait(_POLL_SECONDS)):
                pass
            self.ready.set_result(None)
            self._stop_event.wait()
            server.should_exit = True
            thread.join()
