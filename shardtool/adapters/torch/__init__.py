"""The Loader, and the collators for packs."""

from shardtool.adapters.frameworks import framework

framework("torch")  # It comes first, to explain a torch that is absent or too old.

from shardtool.adapters.torch.loader import Loader  # noqa: E402

__all__ = ["Loader"]
