"""Installs a bundle into its own .venv, which sees the host's packages and changes none of them.

It runs as `python -m runner.install BUNDLE`, under the host's interpreter.
"""

import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from runner.manifest import Manifest


def mismatch(manifest: Manifest) -> str | None:
    python = sysconfig.get_python_version()
    if python != manifest.python:
        return f"is Python {python}"
    if missing := [name for name in manifest.expected if find_spec(name) is None]:
        return f"lacks {', '.join(missing)}"
    if (torch := version("torch").partition("+")[0]) != manifest.torch:
        return f"has torch {torch}"
    return None


def install(bundle: Path) -> None:
    manifest = Manifest.read(bundle)
    if problem := mismatch(manifest):
        sys.exit(
            f"This bundle is for Python {manifest.python} with torch {manifest.torch}, and "
            f"{sys.executable} {problem}. Run it with another interpreter: PYTHON {bundle}/check"
        )
    folder = bundle / ".venv"
    stamp, wanted = folder / "installed.txt", f"{bundle}\n{sys.executable}\n{manifest}\n"
    if stamp.exists() and stamp.read_text() == wanted:
        print(f"{folder} is up to date")
        return

    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # system_site_packages would show the base interpreter's, and the host may itself be a venv.
    hosts = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(bundle)]
    (packages / "host.pth").write_text("\n".join(hosts) + "\n")

    pip = [str(folder / "bin/python"), "-I", "-m", "pip", "--isolated", "install", "--no-index"]
    pip += ["--no-cache-dir", "--disable-pip-version-check", "--no-warn-script-location"]
    # In two steps, so that pip does not judge how the host has installed torch.
    (wheel,) = bundle.glob("wheels/tugline-*.whl")
    subprocess.run([*pip, "--quiet", "--no-deps", "--ignore-installed", wheel], check=True)
    subprocess.run([*pip, "--quiet", "-f", bundle / "wheels", *manifest.carried], check=True)

    # The RPATH of the test programs leads through these; see cmake/InstallGpuPrograms.cmake.
    torch = find_spec("torch")
    assert torch is not None
    (folder / "torch").symlink_to(Path(str(torch.origin)).parent)
    (folder / "tugline").symlink_to(packages / "tugline")
    # Some ways of copying a folder lose the modes.
    for program in bundle.glob("build/tests/*/*"):
        program.chmod(0o755)
    stamp.write_text(wanted)
    print("installed", *sorted(each.stem for each in packages.glob("*.dist-info")))


if __name__ == "__main__":
    install(Path(sys.argv[1]))
