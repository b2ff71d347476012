"""The result of verifying one entry.

Verdicts are stored. Field names passed to `field`, literal values and check names are part of the
storage format. `detail` is display text, and no decision may depend on it.
"""

from datetime import datetime
from typing import Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from ardor.catalog.serialization import Json, format_time

CheckOutcome = Literal["passed", "failed", "incomplete", "claimed", "skipped"]
"""`claimed`: no evidence was offered. `skipped`: the check does not apply. Neither blocks."""
CheckCode = Literal["content_mismatch"]
"""`content_mismatch`: a signature covers other content, or another identifier or type."""
SignatureState = Literal["valid", "absent", "unverifiable", "invalid"]
DigestState = Literal["matches", "mismatch", "unchecked", "absent"]
AttestationStatus = Literal["claimed", "digest matches", "issuer verified", "failed", "expired"]

CATALOG_SIGNATURE = "catalog signature"
"""The name of the check of the publisher's signature on a whole catalog."""


class Check(Struct, frozen=True, omit_defaults=True):
    name: str = field(name="name")
    outcome: CheckOutcome = field(name="outcome")
    detail: str = field(name="detail", default="")
    expires_at: datetime | None = field(name="expires_at", default=None)
    """The time from which this check fails."""
    code: CheckCode | None = field(name="code", default=None)
    """The cause of a failure, where callers distinguish it from other causes."""

    @property
    def is_blocking(self) -> bool:
        """True if the client gate refuses a resource because of this check."""
        return self.outcome in ("failed", "incomplete")

    def apply_expiry(self, now: datetime) -> Self:
        if self.expires_at is None or now < self.expires_at:
            return self
        detail = f"it expired at {format_time(self.expires_at)}"
        return replace(self, outcome="failed", detail=detail, expires_at=None)


class Attestation(Struct, frozen=True, omit_defaults=True):
    type: str = field(name="type")
    uri: str = field(name="uri")
    status: AttestationStatus = field(name="status", default="claimed")
    issuer: str | None = field(name="issuer", default=None)
    """Set only once its signature has been verified."""
    expires_at: datetime | None = field(name="expires_at", default=None)
    detail: str = field(name="detail", default="")
    third_party: str | None = field(name="third_party", default=None)
    """The contributor that lists it, unless that is the publisher."""

    def apply_expiry(self, now: datetime) -> Self:
        if self.expires_at is None or now < self.expires_at:
            return self
        detail = f"it expired at {format_time(self.expires_at)}"
        return replace(self, status="expired", detail=detail)


class Provenance(Struct, frozen=True, omit_defaults=True):
    """The claimed origin of the artifact. It is recorded and not verified."""

    relation: str = field(name="relation")
    source_id: str = field(name="source_id")
    source_digest: str | None = field(name="source_digest", default=None)
    third_party: str | None = field(name="third_party", default=None)
    """The contributor that lists it, unless that is the publisher."""


class Endorsement(Struct, frozen=True, omit_defaults=True):
    """A party that a `did-web-v1` signature authenticates. It grants no authority."""

    signer: str = field(name="signer")
    role: Literal["contributor", "host"] = field(name="role")
    """`contributor` signed a trust manifest for this release, and `host` its own catalog."""
    expires_at: datetime | None = field(name="expires_at", default=None)


class Verdict(Struct, frozen=True, omit_defaults=True):
    """The results of all checks, with no timestamp. `Verdict()` means that nothing was claimed."""

    signature: SignatureState = field(name="signature", default="absent")
    covers_entry: bool = field(name="covers_entry", default=False)
    """True if the publisher signed the whole entry or catalog, which proves it on any host."""
    signed_at: datetime | None = field(name="signed_at", default=None)
    keys: tuple[str, ...] = field(name="keys", default=())
    """Each of the publisher's keys that signed, as its full kid and its RFC 7638 thumbprint."""
    digest: DigestState = field(name="digest", default="absent")
    artifact_digest: str | None = field(name="artifact_digest", default=None)
    """The digest of the fetched artifact or inline data, whether or not one is claimed."""
    claimed_digest: str | None = field(name="claimed_digest", default=None)
    attestations: tuple[Attestation, ...] = field(name="attestations", default=())
    provenance: tuple[Provenance, ...] = field(name="provenance", default=())
    checks: tuple[Check, ...] = field(name="checks", default=())
    """The decisive checks. A failed one excludes the entry."""
    notes: tuple[Check, ...] = field(name="notes", default=())
    """Informational checks: third-party signatures, superseded ones, and unproven claims."""
    endorsements: tuple[Endorsement, ...] = field(name="endorsements", default=())
    card_signature: SignatureState = field(name="card_signature", default="absent")
    """The state of the publisher's signature inside an A2A agent card."""

    @property
    def failures(self) -> tuple[str, ...]:
        """The reasons for which the entry is excluded."""
        failed = (check for check in self.checks if check.outcome == "failed")
        return tuple(f"{check.name}: {check.detail}" for check in failed)

    def apply_expiry(self, now: datetime) -> Verdict:
        """Return this verdict as of `now`, with expired signatures and attestations invalid."""
        if not any(expiry <= now for expiry in self._list_expiry_times()):
            return self
        updated = replace(
            self,
            checks=tuple(check.apply_expiry(now) for check in self.checks),
            notes=tuple(note.apply_expiry(now) for note in self.notes),
            attestations=tuple(attestation.apply_expiry(now) for attestation in self.attestations),
            endorsements=tuple(
                item for item in self.endorsements if not item.expires_at or now < item.expires_at
            ),
        )
        if updated.checks == self.checks:
            return updated
        return replace(updated, signature="invalid", covers_entry=False).demote_identity()

    def demote_identity(self) -> Self:
        """Return this verdict with a `claimed` note in place of a passed identity check."""
        checks = tuple(
            check for check in self.checks if (check.name, check.outcome) != ("identity", "passed")
        )
        if checks == self.checks:
            return self
        detail = "the entry states an identity, and no valid signature proves it"
        note = Check("identity", "claimed", detail)
        return replace(self, checks=checks, notes=(note, *self.notes))

    def get_next_expiry(self, now: datetime) -> datetime | None:
        """Return the next time after `now` at which `apply_expiry` changes this verdict."""
        return min((expiry for expiry in self._list_expiry_times() if expiry > now), default=None)

    def to_summary(self) -> Json:
        """Return the verification fields of a served entry's `ardor` member."""
        summary: Json = {"signature": self.signature, "digest": self.digest}
        if self.artifact_digest:
            summary["artifactDigest"] = self.artifact_digest
        if verified := {
            item.type for item in self.attestations if item.status == "issuer verified"
        }:
            summary["attestations"] = sorted(verified)
        if contributors := {item.signer for item in self.endorsements if item.role != "host"}:
            summary["contributors"] = sorted(contributors)
        if hosts := [item.signer for item in self.endorsements if item.role == "host"]:
            summary["host"] = hosts[0]
        if self.card_signature != "absent":
            summary["cardSignature"] = self.card_signature
        return summary

    def _list_expiry_times(self) -> list[datetime]:
        items: tuple[Check | Attestation | Endorsement, ...] = (
            *self.checks,
            *self.notes,
            *self.attestations,
            *self.endorsements,
        )
        return [item.expires_at for item in items if item.expires_at]


class CheckFailed(Exception):
    """A claim is disproven. The message becomes the check's `detail`."""

    def __init__(self, detail: str, code: CheckCode | None = None) -> None:
        super().__init__(detail)
        self.code = code


class CheckIncomplete(Exception):
    """A claim is neither proven nor disproven. The message becomes the check's `detail`."""
