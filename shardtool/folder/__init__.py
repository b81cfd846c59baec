"""A node's local folder: fetching shards into it, and telling which of its files are needed or in use."""
