"""`tugline.Cluster`."""

from dataclasses import KW_ONLY, dataclass

from tugline._base import checks
from tugline._base.errors import ConfigError
from tugline._base.native import core


@dataclass(frozen=True)
class Cluster:
    """Makes a job wait for nodes that you start with `tugline node --join HOST:PORT`.

    Args:
        listen: "HOST:PORT", with an IPv6 address in brackets. Anything but loopback needs the same
            TUGLINE_SECRET in the environment of every node.
        join_timeout: How many seconds the job waits for all nodes.
        tls: Encrypt the traffic between hosts, with a key that is derived from the secret.
    """

    __module__ = "tugline"

    listen: str = "127.0.0.1:7600"
    join_timeout: float = 600.0
    _: KW_ONLY
    tls: bool = False

    def __post_init__(self) -> None:
        listen = checks.text("listen", self.listen)
        try:
            core.parse_address(listen)
        except ConfigError as error:
            raise ConfigError(f"listen: {error}") from None
        checks.seconds("join_timeout", self.join_timeout)
        checks.flag("tls", self.tls)
