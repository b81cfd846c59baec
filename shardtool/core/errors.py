"""The exceptions that shardtool raises on purpose."""

import errno
import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_LOGIN = re.compile(
    r"(?<=://)[^/\s:]*:[^/\s]*@"  # user and password
    r"|(?<=://)[^/\s:@\[]+:(?!\d*/)[^\s@]*@"  # a password with a slash, as AWS keys have; digits are a port
    r"|(?:(?<=http://)|(?<=https://))[^/\s]*@",  # a token. In other schemes this is a container, as in abfs://
    re.IGNORECASE,
)
_QUERY_END = r"\S*[^\s'\".,:;)]"  # A message may quote a URL, or end a clause with it.
_QUERY = re.compile(rf"(https?://[^\s?]*)\?{_QUERY_END}|\?[\w.-]+={_QUERY_END}", re.IGNORECASE)


def without_login(text: str) -> str:
    return _LOGIN.sub("", text) if "@" in text else text


def redact(text: str) -> str:
    """Remove passwords and signed queries from every URL in `text`."""
    if "://" not in text:
        return text
    text = without_login(text)
    return _QUERY.sub(lambda match: match[1] or "", text) if "?" in text else text


class Error(Exception):
    """A deliberate refusal. The message names the cause and the way out."""

    def __init__(self, message: str, advice: str = "") -> None:
        """`advice` is kept apart from the `fault`, so that a command that it does not suit can leave it out."""
        super().__init__(redact(f"{message} {advice}" if advice else message))
        self.fault = redact(message)


class UsageError(Error):
    """The arguments are wrong, whatever the data holds."""


class BadInput(Error):
    """The data is at fault, so trying again with the same data cannot help."""


class Unreadable(BadInput):
    """One file is damaged, and `reshard --skip-bad` could leave it out."""

    def __init__(self, url: str, cause: str) -> None:
        super().__init__(
            f"{url} cannot be read: {cause}.", "Replace the file, or leave it out with `reshard --skip-bad`."
        )
        self.url = redact(str(url))
        self.cause = cause

    def __reduce__(self) -> tuple[type["Unreadable"], tuple[str, str]]:
        return Unreadable, (self.url, self.cause)


class Undecodable(BadInput):
    """One sample holds a damaged file, and `Reader(skip_bad=True)` could leave it out."""

    row = -1  # of that sample in a batch of columns, if it is known


def refuse_if_out_of_files(error: BaseException | None) -> None:
    """Report a lack of descriptors as such, so that no file or server is blamed. A library may have wrapped it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            limit = os.sysconf("SC_OPEN_MAX")
            raise Error(
                f"Too many open files. This process may have {limit:,}. Close some, or raise `ulimit -n`."
            ) from None
        if isinstance(error, OSError) and error.errno == errno.ENFILE:
            raise Error("Too many open files on this machine. Close some, or raise its limit with sysctl.") from None
        error = error.__context__


@contextmanager
def explaining_os_errors(place: str = "") -> Iterator[None]:
    """Turn the operating system's refusals into `Error`s, naming `place` if the system names no file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        refuse_if_out_of_files(error)
        where = error.filename or place or "a file"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some disk space and run the command again; finished shards are kept."
        elif error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            advice = "Check its permissions, or choose another place."
        else:
            advice = "Check the path and run the command again."
        raise Error(f"Cannot use {where}: {error.strerror}. {advice}") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (module, module.partition(".")[0]):
            raise
        raise Error(f"This needs {error.name}, which is not installed. Run: pip install {extra}") from error
