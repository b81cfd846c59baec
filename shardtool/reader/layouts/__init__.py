"""How rows lie in each kind of staged file. spec/formats.md specifies them."""
