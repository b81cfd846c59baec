"""`verify`: proving that nothing was lost, repeated or damaged."""

from shardtool.verification.command import Verified, verify

__all__ = ["Verified", "verify"]
