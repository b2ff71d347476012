"""Search any ARD registry, verify a result, and connect to the resource.

Each name is imported on first use, so that a search loads no verifier, policy engine or SDK.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ardor.client.api import AsyncClient as AsyncClient
    from ardor.client.blocking import Client as Client
    from ardor.client.gate import AsyncGate as AsyncGate
    from ardor.client.gate import Gate as Gate
    from ardor.client.model_output import shortlist as shortlist
    from ardor.client.protocols import Grant as Grant
    from ardor.client.protocols import open_a2a as open_a2a
    from ardor.client.protocols import open_http as open_http
    from ardor.client.protocols import open_mcp as open_mcp
    from ardor.client.resource import Command as Command
    from ardor.client.resource import GateRefusal as GateRefusal
    from ardor.client.resource import Report as Report
    from ardor.client.resource import Resource as Resource
    from ardor.client.responses import Page as Page
    from ardor.client.responses import Referral as Referral
    from ardor.client.responses import Result as Result
    from ardor.client.responses import ToolPage as ToolPage
    from ardor.client.tool_gate import ToolGate as ToolGate

_EXPORTS_BY_MODULE = {
    "api": ("AsyncClient",),
    "blocking": ("Client",),
    "gate": ("AsyncGate", "Gate"),
    "model_output": ("shortlist",),
    "protocols": ("Grant", "open_a2a", "open_http", "open_mcp"),
    "resource": ("Command", "GateRefusal", "Report", "Resource"),
    "responses": ("Page", "Referral", "Result", "ToolPage"),
    "tool_gate": ("ToolGate",),
}
__all__ = [name for names in _EXPORTS_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
