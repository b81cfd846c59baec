"""A botocore client from the storage options that s3fs users know."""

import functools
from collections.abc import Mapping
from typing import Any

import botocore.session
import fsspec.config
from botocore.config import Config

_CONFIG = {
    "retries": {"total_max_attempts": 1},  # one layer retries, and it is ours
    "max_pool_connections": 256,
    "connect_timeout": 10,  # also how long a server may stop reading an upload
    "read_timeout": 15,
}
_CLIENT_ARGUMENTS = {
    "key": "aws_access_key_id",
    "username": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "password": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
    "use_ssl": "use_ssl",
}
_OTHERS = ("anon", "profile", "requester_pays", "client_kwargs", "config_kwargs", "s3_additional_kwargs")
# These tune s3fs's own buffers and caches, so a dict that is shared with pandas or datasets may hold them.
_UNUSED = ("default_", "cache_", "listings_", "max_", "use_listings", "skip_instance", "fixed_upload", "version_aware")


class S3Client:
    def __init__(self, given: Mapping[str, Any]) -> None:
        options = {**fsspec.config.conf.get("s3", {}), **given}
        for name in options:
            if name not in _CLIENT_ARGUMENTS and name not in _OTHERS and not name.startswith(_UNUSED):
                raise ValueError(f"{name} is not one of the options {', '.join([*_CLIENT_ARGUMENTS, *_OTHERS])}")
        arguments = {to: options[name] for name, to in _CLIENT_ARGUMENTS.items() if options.get(name) is not None}
        config = {**_CONFIG, **(options.get("config_kwargs") or {})}
        if options.get("anon"):
            config["signature_version"] = botocore.UNSIGNED
        session = botocore.session.Session(profile=options.get("profile"))
        arguments = {**(options.get("client_kwargs") or {}), **arguments}
        self._client = session.create_client("s3", config=Config(**config), **arguments)
        self._extras = dict(options.get("s3_additional_kwargs") or {})
        if options.get("requester_pays"):
            self._extras["RequestPayer"] = "requester"

    @functools.cached_property
    def _extras_by_method(self) -> dict[str, dict[str, Any]]:
        """A request refuses arguments that are meant for others, such as an ACL on a read."""
        meta = self._client.meta
        shapes = {
            method: meta.service_model.operation_model(api).input_shape
            for method, api in meta.method_to_api_mapping.items()
        }
        return {
            method: {k: v for k, v in self._extras.items() if shape and k in shape.members}
            for method, shape in shapes.items()
        }

    def request(self, method: str, **arguments: Any) -> Any:
        extras = self._extras_by_method[method] if self._extras else {}
        return getattr(self._client, method)(**{**extras, **arguments})
