"""Probes the endpoints of entries, and sends events that need a person to webhooks."""
