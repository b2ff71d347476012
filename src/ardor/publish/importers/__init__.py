"""Readers that create build inputs from client configurations, inventories and live services."""
