"""How rows lie in each kind of staged file. docs/formats.md specifies them."""
