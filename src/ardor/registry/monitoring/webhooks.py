"""Sends the queued messages to one webhook, signed as the Standard Webhooks specification defines.

A lease lets one process send a message at a time. The message stays in the store until the
receiver acknowledges it, so a crash after sending repeats it, with the same `webhook-id`.
"""

import asyncio
import base64
import hmac
import logging
import os
import time
from collections.abc import Callable

from ardor.catalog.entry import compute_digest
from ardor.errors import ArdorError, InvalidArgument
from ardor.net.addresses import get_origin
from ardor.net.fetcher import Fetcher
from ardor.net.settings import FetchSettings
from ardor.policy.authorization import SYSTEM
from ardor.settings import WebhookSettings
from ardor.store import webhooks
from ardor.store.changelog import begin_change
from ardor.store.database import Database
from ardor.store.webhooks import StoredDelivery

log = logging.getLogger("ardor")

LEASE_SECONDS = 60
INITIAL_RETRY_SECONDS = 5
MAX_RETRY_SECONDS = 3600
MAX_AGE_SECONDS = 3 * 86_400

_TIMEOUT_SECONDS = 8
"""Less than the time for which a shutdown waits for a background thread."""
_BATCH_SIZE = 16
_SECRET_PREFIX = "whsec_"
_MIN_SECRET_BYTES = 24


class WebhookSender:
    def __init__(
        self,
        database: Database,
        webhook: WebhookSettings,
        fetch: FetchSettings,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Raise `InvalidArgument` if the variable `webhook.secret_env` holds no valid secret."""
        self._database, self._fetch, self._clock = database, fetch, clock
        self._url, self._key = webhook.url, compute_webhook_key(webhook)
        self._secret = read_secret(webhook.secret_env)

    def send_messages(self) -> None:
        """Make one attempt at each of the oldest due messages."""
        leased = webhooks.lease_deliveries(
            self._database, self._key, _BATCH_SIZE, self._clock(), LEASE_SECONDS
        )
        errors = asyncio.run(self._post_messages(leased)) if leased else []
        for delivery, error in zip(leased, errors, strict=True):
            delay_seconds = min(INITIAL_RETRY_SECONDS << (delivery.attempts - 1), MAX_RETRY_SECONDS)
            retry_at = self._clock() + delay_seconds if error else None
            webhooks.finish_attempt(self._database, delivery.id, retry_at)
        if error := next(filter(None, errors), ""):
            log.warning(
                "The webhook at %s failed, and will be retried: %s", get_origin(self._url), error
            )

    async def _post_messages(self, deliveries: list[StoredDelivery]) -> list[str]:
        async with Fetcher(self._fetch) as fetcher:
            return await asyncio.gather(*(self._post_message(item, fetcher) for item in deliveries))

    async def _post_message(self, delivery: StoredDelivery, fetcher: Fetcher) -> str:
        """Return an error message, or "" if the receiver acknowledged `delivery`."""
        timestamp, body = str(int(self._clock())), delivery.body.encode()
        mac = hmac.digest(self._secret, f"{delivery.id}.{timestamp}.".encode() + body, "sha256")
        headers = {
            "Content-Type": "application/json",
            "webhook-id": delivery.id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{base64.b64encode(mac).decode()}",
        }
        try:
            status = await fetcher.fetch_status(
                "POST", self._url, headers, body, is_user_supplied=True, timeout=_TIMEOUT_SECONDS
            )
        except ArdorError as error:
            return str(error)
        return "" if 200 <= status < 300 else f"it returned status {status}"


def compute_webhook_key(webhook: WebhookSettings) -> str:
    """Return the name under which the messages for `webhook` are stored."""
    return compute_digest(webhook.url.encode())


def read_secret(variable: str) -> bytes:
    """Return the signing key in the environment `variable`: base64, optionally after `whsec_`."""
    try:
        text = os.environ.get(variable, "").strip().removeprefix(_SECRET_PREFIX)
        secret = base64.b64decode(text, validate=True)
    except ValueError:
        secret = b""
    if len(secret) < _MIN_SECRET_BYTES:
        raise InvalidArgument(
            f"webhooks.secret_env names {variable}, which must hold at least {_MIN_SECRET_BYTES} "
            "random bytes in base64; generate them with `openssl rand -base64 32`"
        )
    return secret


def delete_expired_messages(database: Database, now: float) -> None:
    """Delete the messages that are older than `MAX_AGE_SECONDS`, and record an audit event."""
    with database.begin_read() as connection:
        if not webhooks.count_deliveries(connection, now - MAX_AGE_SECONDS):
            return
    with begin_change(database) as change:
        if count := webhooks.delete_expired_deliveries(change, now - MAX_AGE_SECONDS):
            change.record_event(SYSTEM.id, "webhook.expire", {"count": count})
            log.error("%d webhook messages expired before their receiver acknowledged them", count)
