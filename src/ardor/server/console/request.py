"""A console request: its parameters, caller and session, and the responses that it can produce."""

from typing import Any, NamedTuple
from urllib.parse import quote, urlencode, urlsplit

from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from ardor.config import format_validation_error
from ardor.errors import ArdorError, InvalidArgument, format_truncated
from ardor.policy.authorization import ANONYMOUS, Caller, has_role
from ardor.registry.app import Registry
from ardor.registry.services.console_sessions import SessionStore
from ardor.server.auth.authenticator import Authenticator
from ardor.server.console.rendering import TEMPLATES
from ardor.server.console.session import ConsoleSession, SignedCookies
from ardor.settings import Role

_MAX_OFFSET_DIGITS = 9
_MAX_NOTICE_LENGTH = 500
_NOTICE_TTL_SECONDS = 60


class NavigationLink(NamedTuple):
    name: str
    label: str
    path: str
    roles: tuple[Role, ...]
    """The page requires any one of these roles, or none if this is empty."""


_NAVIGATION = {
    "Find": [NavigationLink("search", "Search", "", ("reader",))],
    "Govern": [
        NavigationLink("overview", "Overview", "console/overview", ("curator", "auditor")),
        NavigationLink("review", "Review", "console/review", ("curator",)),
        NavigationLink("sources", "Sources", "console/sources", ("curator",)),
        NavigationLink("revocations", "Revocations", "console/revocations", ("curator",)),
        NavigationLink("audit", "Audit", "console/audit", ("auditor",)),
    ],
    "Build": [
        NavigationLink("import", "Import", "console/import", ("publisher",)),
        NavigationLink("check", "Check a catalog", "console/check", ("reader",)),
        NavigationLink("docs", "API reference", "docs", ()),
    ],
}


class ConsoleRequest:
    """The argument of every page handler. Templates receive it as `request`."""

    def __init__(self, http_request: Request, registry: Registry) -> None:
        self.http_request, self.registry = http_request, registry
        self.authenticator: Authenticator = http_request.scope["authenticator"]
        self.base_url: str = http_request.scope["base_url"]
        self.caller: Caller = http_request.scope["caller"]
        self.cookies = SignedCookies(http_request, registry.secret)
        store = SessionStore(registry.database)
        self.session = ConsoleSession(self.cookies, self.authenticator, store)
        self.query, self.form = http_request.query_params, FormData()
        self.error: ArdorError | None = None
        """Why the form or query was rejected. The page shows it above the submitted values."""
        self._root_path = urlsplit(self.base_url).path

    @property
    def is_signed_in(self) -> bool:
        return self.caller.id != ANONYMOUS.id

    @property
    def relative_url(self) -> str:
        """The current path and query, relative to the console's root."""
        path, query = self.http_request.scope["path"].lstrip("/"), self.query.multi_items()
        return quote(path) + (f"?{urlencode(query)}" if query else "")

    @property
    def navigation(self) -> dict[str, list[NavigationLink]]:
        """The caller's links. An anonymous caller gets all; restricted ones redirect to sign-in."""
        return {
            group: [
                link for link in links if self.has_any_role(*link.roles) or not self.is_signed_in
            ]
            for group, links in _NAVIGATION.items()
        }

    def has_any_role(self, *roles: Role) -> bool:
        """Return True if the caller has one of `roles`, or if `roles` is empty."""
        return not roles or any(has_role(self.caller, role) for role in roles)

    def get_param(self, name: str) -> str:
        """Return the query parameter `name` without surrounding whitespace, or an empty string."""
        return self.query.get(name, "").strip()

    def get_field(self, name: str) -> str:
        """Return the form field `name`, or an empty string if it is absent or a file."""
        value = self.form.get(name)
        return value if isinstance(value, str) else ""

    def get_offset(self) -> int:
        """Return the query parameter `offset`, or 0. Raise `InvalidArgument` if it is invalid."""
        text = self.get_param("offset") or "0"
        if not (text.isascii() and text.isdigit() and len(text) <= _MAX_OFFSET_DIGITS):
            raise InvalidArgument(
                f"the offset {format_truncated(text)} is not an integer "
                f"of up to {_MAX_OFFSET_DIGITS} digits"
            )
        return int(text)

    def build_url(self, path: str = "", /, **params: Any) -> str:
        """Return a link to `path`, with the proxy's path prefix. Empty `params` are omitted."""
        nonempty_params = {name: value for name, value in params.items() if value}
        query = urlencode(nonempty_params, doseq=True, safe=":/")
        return self._root_path + path + (f"?{query}" if query else "")

    def build_current_url(self, **changes: Any) -> str:
        """Return a link to the current page, with `changes` applied to its parameters."""
        params = {name: self.query.getlist(name) for name in self.query if name != "live"}
        return self.build_url(self.relative_url.partition("?")[0], **params | changes)

    def render_page(self, template_name: str, /, **context: Any) -> Response:
        """Render a template with `context`. The response has the status of `error`, if set."""
        notice = self.cookies.pop_value("banner")
        context |= {"request": self, "build_url": self.build_url, "notice": notice}
        html = TEMPLATES.get_template(f"{template_name}.html").render(context)
        return HTMLResponse(html.encode(errors="replace"), self.error.status if self.error else 200)

    def create_redirect(self, url: str, notice: str = "", *, is_warning: bool = False) -> Response:
        """Redirect to `url`. The next page shows `notice` once, as a success or a warning."""
        if notice:
            if len(notice) > _MAX_NOTICE_LENGTH:
                notice = notice[:_MAX_NOTICE_LENGTH] + "…"
            value = {"text": notice, "tone": "warn" if is_warning else "good"}
            self.cookies.set_value("banner", value, _NOTICE_TTL_SECONDS)
        return RedirectResponse(url, 303)


def validate_fields[M: BaseModel](model: type[M], /, **values: Any) -> M:
    """Create `model` from user-supplied `values`. Raise `InvalidArgument` if they are invalid."""
    try:
        return model(**values)
    except ValidationError as error:
        raise InvalidArgument(format_validation_error(error)) from None
