"""Agent cards that the A2A SDK signs and serializes."""

from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer
from google.protobuf.json_format import MessageToDict, ParseDict
from jwt import PyJWK

AGENT_CARD = {
    "name": "Météo agent",
    "description": "Forecasts the weather.",
    "version": "1.0.0",
    "supportedInterfaces": [
        {
            "url": "https://acme.example/a2a",
            "protocolBinding": "JSONRPC",
            "protocolVersion": version,
        }
        for version in ("1.0", "0.3")
    ],
    "capabilities": {
        "streaming": False,
        "extensions": [{"uri": "a:b", "params": {"unit": "", "n": 1}}],
    },
    "securitySchemes": {"token": {"httpAuthSecurityScheme": {"scheme": "bearer"}}},
    "securityRequirements": [{"schemes": {"token": {}}}],
    "defaultInputModes": ["text/plain"],
    "defaultOutputModes": ["text/plain"],
    "skills": [{"id": "forecast", "name": "Forecast", "description": "Rain?", "tags": ["sky"]}],
}


def sign_agent_card(signer, *, as_served=True, **header):
    """Return `AGENT_CARD` signed by `signer`. With `as_served`, an SDK server adds 0.3 members."""
    sign_card = create_agent_card_signer(
        PyJWK(signer.key.as_dict(private=True), signer.alg),
        {"alg": signer.alg, "kid": signer.kid, "typ": "JOSE", **header},
    )
    card = sign_card(ParseDict(AGENT_CARD, AgentCard()))
    return agent_card_to_dict(card) if as_served else MessageToDict(card)
