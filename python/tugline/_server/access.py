"""Who may call the server: whoever has the key or, if there is none, programs on this host."""

import hashlib
import hmac
import ipaddress
import os
import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tugline._base.errors import ConfigError
from tugline._server.responses import ApiError

KEY_VARIABLE = "TUGLINE_API_KEY"


class Access:
    def __init__(self, host: str) -> None:
        """Takes the key out of the environment, since no child process needs it."""
        key = os.environ.pop(KEY_VARIABLE, "")
        if not re.fullmatch(r"[!-~]*", key):
            raise ConfigError(
                f"{KEY_VARIABLE} must be printable ASCII without spaces, as a header carries it"
            )
        self._digest = _digest(key) if key else None
        self._host = host

    def check_address(self, address: str) -> None:
        if self._digest is None and not _is_loopback(address):
            raise ConfigError(
                f"--host {self._host} is not loopback, so it needs a key: set {KEY_VARIABLE}, "
                "for example to the output of `openssl rand -hex 32`"
            )

    def check_request(self, headers: Headers) -> None:
        if self._digest is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(_digest(key.strip()), self._digest)
            if not (is_right and scheme.lower() == "bearer"):
                message = "the API key is missing or wrong; send 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
            return
        # Any web page can make a browser call loopback. Origin then names the page or, after DNS
        # rebinding, Host does.
        for header, prefix in (("Host", "//"), ("Origin", "")):
            if header in headers and not self._is_local(prefix + headers[header]):
                message = f"the {header} header is not local; set {KEY_VARIABLE} to allow others"
                raise ApiError(403, message)

    def _is_local(self, url: str) -> bool:
        try:
            name = urlsplit(url).hostname or ""
        except ValueError:
            return False
        return name in ("localhost", self._host.lower()) or _is_loopback(name)


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not show the key's."""
    return hashlib.sha256(key.encode()).digest()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
