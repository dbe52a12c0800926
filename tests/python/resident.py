"""The memory that a process has really used, as against what it has reserved."""

from contextlib import suppress
from pathlib import Path


def peak_mebibytes(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def reset_own_peak():
    # Where a sandbox refuses this, growth counts from the old peak.
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
