"""Runs the `meshmul` command that was built with this package."""

import os
import signal
import sys
from pathlib import Path


def main() -> int:
    folder = Path(__file__).parent / "bin"
    if (folder / "meshmul").exists():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would keep
        os.execv(folder / "meshmul", ["meshmul", *sys.argv[1:]])
    note = folder / "missing.txt"
    missing = note.read_text() if note.exists() else "its C++ libraries"
    print(
        f"meshmul: the command was not built, because {missing} could be neither found nor "
        "downloaded.\nInstall them (on Debian or Ubuntu: apt install libcli11-dev libfmt-dev "
        "nlohmann-json3-dev), then install meshmul again with pip's --force-reinstall "
        "--no-cache-dir.",
        file=sys.stderr,
    )
    return 2


if __name__ == "__main__":
    sys.exit(main())
