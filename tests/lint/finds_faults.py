"""Fails unless the clang-tidy command in the arguments finds just what faults.cpp has marked."""

import re
import subprocess
import sys
from pathlib import Path

FAULTS = Path(__file__).with_name("faults.cpp")

marked = {
    (number, check)
    for number, line in enumerate(FAULTS.read_text().splitlines(), 1)
    for check in re.findall(r"// finds (\S+)", line)
}
command = [*sys.argv[1:], FAULTS, "--", "-std=c++20", "-isystem", FAULTS.with_name("library")]
# Beside the tests, the lint may wait long for a core.
done = subprocess.run(command, capture_output=True, text=True, timeout=3600, check=False)
errors = re.findall(r"faults\.cpp:(\d+):\d+: error: .*\[([\w-]+)", done.stdout)
found = {(int(number), check) for number, check in errors}
if found != marked or done.returncode == 0:
    sys.exit(
        f"{done.stdout}{done.stderr}clang-tidy exited with {done.returncode} on {FAULTS}\n"
        f"missed: {sorted(marked - found)}\nnot marked: {sorted(found - marked)}"
    )
