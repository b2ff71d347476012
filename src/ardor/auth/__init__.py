"""Verification of OIDC access tokens, and OAuth discovery for the registry and the gateway."""
