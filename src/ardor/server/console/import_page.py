"""The page that imports an MCP client configuration or a CSV inventory."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.responses import Response

from ardor.catalog.serialization import Json
from ardor.errors import InvalidArgument, PermissionDenied
from ardor.policy.authorization import Caller, require_role
from ardor.publish.importers.uploads import Upload, import_upload
from ardor.registry.services.submissions import SubmissionService
from ardor.server.console.request import ConsoleRequest

_MAX_ROW_COUNT = 200


@dataclass(frozen=True)
class _LocalSubmissionApi:
    """The `SubmissionApi` of this registry, for one caller."""

    service: SubmissionService
    caller: Caller

    def preview_manifest(self, manifest: Json) -> Any:
        previews = self.service.preview_manifest(self.caller, msgspec.json.encode(manifest))
        return [preview.model_dump() for preview in previews]

    def submit_manifest(self, manifest: Json) -> Any:
        return self.service.submit_manifest(self.caller, msgspec.json.encode(manifest)).model_dump()


def show_import(request: ConsoleRequest) -> Response:
    require_role(request.caller, "publisher")
    return request.render_page("import", report=None)


def submit_import(request: ConsoleRequest) -> Response:
    """Import the form's file or text or, if the field `do` is `preview`, store nothing."""
    require_role(request.caller, "publisher")
    registry, publisher = request.registry, request.get_field("publisher").strip()
    if not publisher:
        raise InvalidArgument("enter the publisher's domain")
    is_preview = request.get_field("do") == "preview"
    try:
        report = import_upload(
            _read_upload(request),
            publisher,
            _LocalSubmissionApi(registry.submission_service, request.caller),
            registry.settings,
            connect=bool(request.get_field("connect")),
            dry_run=is_preview,
        )
    except PermissionDenied as error:  # a wrong publisher is corrected in the form
        request.error = error
        return show_import(request)
    submissions = sorted(
        report.submissions,
        key=lambda item: (not item.is_refused, not item.error, not item.is_changed),
    )
    return request.render_page(
        "import",
        report=report,
        is_preview=is_preview,
        rows=submissions[:_MAX_ROW_COUNT],
        change_counts=sorted(Counter(item.change for item in submissions).items()),
        held_count=sum(item.state == "held" for item in submissions),
        refused_count=sum(item.is_refused for item in submissions),
        unlisted_count=sum(bool(item.error) for item in submissions),
    )


def _read_upload(request: ConsoleRequest) -> Upload:
    file, text = request.form.get("file"), request.get_field("text")
    if isinstance(file, UploadFile) and file.filename:
        if text.strip():
            raise InvalidArgument("choose a file or paste its text, but not both")
        return Upload(file.filename, file.file.read())
    if not text.strip():
        raise InvalidArgument("choose a file or paste its text")
    return Upload("", text.encode(errors="replace"))
