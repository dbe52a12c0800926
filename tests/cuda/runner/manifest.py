"""What a bundle was built for, and from what."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FILE_NAME = "bundle.json"


@dataclass(frozen=True)
class Manifest:
    torch: str
    python: str
    built: str
    # Requirements whose wheels the bundle carries, and packages that the host must have.
    carried: list[str]
    expected: list[str]

    @classmethod
    def read(cls, bundle: Path) -> "Manifest":
        return cls(**json.loads((bundle / FILE_NAME).read_text()))

    def write(self, bundle: Path) -> None:
        (bundle / FILE_NAME).write_text(json.dumps(asdict(self), indent=2) + "\n")
