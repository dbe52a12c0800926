"""Checks that no tracked file uses a private word that the field's own term has replaced."""

import re
import subprocess
import sys
from pathlib import Path

# Each pattern, and what to write instead. A word that has any honest use here does not belong.
RETIRED = {
    r"muster(s|ed|ing)?": "bootstrap",
    r"rosters?": "membership",
    r"waybills?": "batch header",
    r"desks?": "scheduler",
    r"clerks?": "the actor's own name",
    r"residents": "actors",
    r"post offices?": "RPC router",
    r"notice boards?": "rendezvous store",
    r"parcels?": "tensor bundle",
    r"logbooks?": "flight recorder",
    r"last words": "crash handler",
    r"stand ins?": "fake tensor, or dummy",
    r"rectifiers?": "ReLU",
    r"free sizes?": "dynamic dimension",
    # torch's ReduceLROnPlateau has a keyword of this name.
    r"patience(?!=)": "timeout",
    r"doom(s|ed)?": "marked for eviction, or failed",
}
# A letter of the alphabet and a resident set are honest, so only the types of those names count.
_TYPE = re.compile(r"\b(Letter|Resident)\b(?! (case|set|memory))")
_EXEMPT = ("CHANGELOG.md", "tests/python/data/", "tests/lint/words.py")
_ANY = re.compile(rf"\b(?:{'|'.join(RETIRED)})\b")
_WORD_BOUNDARY = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")


def faults_of(text):
    """Yields each line number and fault. Words count inside snake_case and CamelCase names too."""
    spaced = _WORD_BOUNDARY.sub(" ", text).lower()
    for found in _ANY.finditer(spaced):
        term = next(term for pattern, term in RETIRED.items() if re.fullmatch(pattern, found[0]))
        yield spaced.count("\n", 0, found.start()) + 1, f"for '{found[0]}', write: {term}"
    for found in _TYPE.finditer(text):
        yield text.count("\n", 0, found.start()) + 1, f"for '{found[0]}', name the actor or request"


def faults_in(root):
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=root, text=True)
    for name in names.split("\0"):
        if name.startswith(_EXEMPT) or not (root / name).is_file():
            continue
        for _, fault in faults_of(name):
            yield f"{name}: in its name, {fault}"
        for number, fault in faults_of((root / name).read_text(errors="replace")):
            yield f"{name}:{number}: {fault}"


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(Path(__file__).parents[2])) or None)
