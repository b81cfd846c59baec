"""Dividing samples among ranks. `reshard` and `plan` share it, so that they write the same manifests."""
