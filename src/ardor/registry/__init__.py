"""The use cases of a registry: admission, queries, federation and governance."""
