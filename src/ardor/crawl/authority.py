"""Derives a catalog's authority from the links and redirects by which it was reached.

- A host is authoritative for the manifests that it references itself: at its well-known paths, in
  its robots.txt or home page, or at a user-supplied URL on it, wherever these redirect.
- It delegates that authority to a catalog that one of those manifests links to, and to that
  catalog's same-origin links. The linked host cannot delegate it to a third host.
- Any other file is only stored on the host. A link from a third party gives it no authority.
- Operator authority applies only while every link and redirect stays on the source's origin. So do
  the source's credential and the address-check exemption of a literal host.
"""

from typing import NamedTuple

from ardor.catalog.entry import Entry
from ardor.catalog.identifier import get_site_domain
from ardor.catalog.manifest import WELL_KNOWN_PATHS
from ardor.catalog.skill_index import SKILL_INDEX_PATH
from ardor.net.addresses import get_origin, get_url_host
from ardor.trust.identity import Authority, is_authoritative_for
from ardor.trust.verdict import Verdict


class AuthorityContext(NamedTuple):
    """The authority that a manifest has through the route by which it was reached."""

    operator: bool = False
    authoritative_hosts: frozenset[str] = frozenset()
    """The hosts whose `origin` authority the manifest has."""
    delegating_hosts: frozenset[str] = frozenset()
    """The subset of `authoritative_hosts` that its cross-origin links also inherit."""
    imported: bool = False
    """True if Ardor generated the manifest from another kind of registry."""
    is_same_origin: bool = False
    """True if no link or redirect on the route left the source's origin."""

    @classmethod
    def for_source(cls, host: str, *, operator: bool) -> AuthorityContext:
        """Return the initial context of a source on `host`."""
        return cls(operator, frozenset({host}), frozenset({host}), is_same_origin=True)

    def follow_link(self, parent_url: str, url: str) -> AuthorityContext:
        """Return the context that the catalog at `parent_url` delegates to its link to `url`."""
        is_same_origin = bool(parent_url) and get_origin(parent_url) == get_origin(url)
        authoritative_hosts = self.authoritative_hosts if is_same_origin else self.delegating_hosts
        return AuthorityContext(
            self.operator, authoritative_hosts, is_same_origin=self.is_same_origin
        )

    def follow_redirects(self, route: tuple[str, ...], source_origin: str) -> AuthorityContext:
        """Return the context after fetching a link.

        `route` is the requested URL followed by each redirect target. `source_origin` is the origin
        of the source being crawled.
        """
        is_on_source_origin = all(get_origin(url) == source_origin for url in route)
        https_urls = [url for url in route if url.startswith("https://")]
        inherited = self if len(https_urls) == len(route) else AuthorityContext()
        well_known_hosts = {get_url_host(url) for url in https_urls if _is_well_known_manifest(url)}
        same_owner_hosts = {
            host
            for host in inherited.authoritative_hosts
            if has_same_owner(host, get_url_host(route[-1]))
        }
        authoritative_hosts, delegating_hosts = (
            inherited.authoritative_hosts | well_known_hosts,
            inherited.delegating_hosts | well_known_hosts | same_owner_hosts,
        )
        return AuthorityContext(
            self.operator and is_on_source_origin,
            authoritative_hosts,
            delegating_hosts,
            is_same_origin=self.is_same_origin and is_on_source_origin,
        )

    def merge_context(self, other: AuthorityContext) -> AuthorityContext:
        """Return the context of a manifest that was reached through both this one and `other`."""
        return AuthorityContext(
            self.operator or other.operator,
            self.authoritative_hosts | other.authoritative_hosts,
            self.delegating_hosts | other.delegating_hosts,
            is_same_origin=self.is_same_origin or other.is_same_origin,
        )

    def get_authority(self, entry: Entry, verdict: Verdict) -> Authority:
        """Return the authority of `entry`, which is listed in a manifest with this context."""
        if self.imported:
            return "imported"
        if self.operator:
            return "operator"
        if any(is_authoritative_for(host, entry.identifier) for host in self.authoritative_hosts):
            return "origin"
        return "signed" if verdict.covers_entry else "unproven"


def has_same_owner(host: str, other_host: str) -> bool:
    """Return True if both hosts are in the same registrable domain."""
    return get_site_domain(host) == get_site_domain(other_host)


def _is_well_known_manifest(url: str) -> bool:
    return url.removeprefix(get_origin(url)) in (*WELL_KNOWN_PATHS, SKILL_INDEX_PATH)
