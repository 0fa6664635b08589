"""Gives a Linux wheel the manylinux tag that its native modules meet.

scikit-build-core tags it `linux_x86_64` or the like. pip installs that on any Linux, where it fails
to import if glibc or libstdc++ is older than the one that it was built against.
"""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

from packaging.tags import platform_tags

REQUIRES = ["auditwheel>=6.8", "wheel"] if sys.platform == "linux" else []


def _run(*arguments: str | Path) -> str:
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def retag(wheel: Path) -> str:
    """Returns the wheel's new file name."""
    # A build without isolation has only what is installed, and its wheel is for that machine.
    if not (REQUIRES and all(map(importlib.util.find_spec, ["auditwheel", "wheel"]))):
        return wheel.name
    tag = json.loads(_run("auditwheel", "show", "--json", wheel))["overall_tag"]
    # A compiler newer than the system's can need a tag that pip would refuse on this very machine.
    if tag not in platform_tags():
        return wheel.name
    return _run("wheel", "tags", "--remove", "--platform-tag", tag, wheel).strip()
