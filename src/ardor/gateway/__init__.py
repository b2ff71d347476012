"""The gateway: one MCP server through which an agent finds tools and calls them."""
