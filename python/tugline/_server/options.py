"""What the operator chooses. docs/server.md explains each flag."""

from dataclasses import dataclass
from importlib.util import find_spec

from tugline._base.errors import ConfigError

QUANTIZATIONS = ("int8", "int4")
DTYPES = ("float32", "bfloat16", "float16")
# Each open sequence has a thread.
MAX_SEQUENCES = 4096

_PACKAGES = ("starlette", "uvicorn", "uvloop", "prometheus_client", "transformers", "jinja2")


@dataclass(frozen=True, kw_only=True)
class Options:
    model: str
    name: str | None = None
    tokenizer: str | None = None
    embeddings: bool = False
    dtype: str | None = None
    quantize: str | None = None

    host: str = "127.0.0.1"
    port: int = 8000
    max_body_mb: float = 4.0
    max_length: int | None = None
    max_running: int = 64
    max_queue: int = 256
    drain_timeout: float = 300.0

    pp: int = 1
    mp: int = 1
    device: str = "cpu"
    threads: int | None = None
    kv_cache_mb: int | None = None
    max_batch_tokens: int | None = None
    cluster: str | None = None
    tls: bool = False


def check_packages() -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ConfigError(f"it needs {', '.join(missing)}: pip install 'tugline[serve]'")
