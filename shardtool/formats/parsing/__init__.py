"""Byte-level syntax of the formats that no library reads fast or strictly enough."""
