"""The supported Pythons on this machine. As a script, it prints the path of the newest."""

import os
import re
import subprocess
import sys
from pathlib import Path


def pythons():
    """One interpreter of each version that is on the path or in pyenv, by its minor number."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    folders = [*pyenv.glob("versions/*/bin"), *map(Path, os.get_exec_path())]
    found = {sys.version_info.minor: sys.executable}
    for path in (path for folder in folders for path in folder.glob("python3.*")):
        minor = int(name[1]) if (name := re.fullmatch(r"python3\.(\d+)", path.name)) else 0
        if minor >= 11 and minor not in found:
            # A shim may stand for no interpreter, and Debian's may lack pip.
            trial = subprocess.run([path, "-c", "import ensurepip"], capture_output=True)
            found |= {} if trial.returncode else {minor: path}
    return found


if __name__ == "__main__":
    minor, path = max(pythons().items())
    print(path) if minor >= 12 else sys.exit("The GPU kernels need Python 3.12 or later.")
