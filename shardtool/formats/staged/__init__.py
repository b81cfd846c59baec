"""Random access to staged shards."""
