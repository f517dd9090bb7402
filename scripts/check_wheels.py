"""Check that the base install needs no compiler: `python scripts/check_wheels.py`.

It resolves the dependencies from wheels alone, for each platform and Python that we support, and
installs nothing. It uses uv because pip reads environment markers for the running platform only.
"""

from __future__ import annotations

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from uv import find_uv_bin

UV = find_uv_bin()  # Once: its first call is not safe in threads.
PROJECT = Path(__file__).parent.parent / "pyproject.toml"
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-apple-darwin",
    "x86_64-pc-windows-msvc",
]
PYTHONS = ["3.11", "3.12", "3.13", "3.14"]


def resolve(platform: str, python: str) -> subprocess.CompletedProcess[str]:
    command = [UV, "pip", "compile", str(PROJECT), "--only-binary", ":all:"]
    command += ["--python-platform", platform, "--python-version", python]
    command += ["--python", sys.executable]
    return subprocess.run(command, capture_output=True, text=True)


def main() -> int:
    targets = list(itertools.product(PLATFORMS, PYTHONS))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda target: resolve(*target), targets))
    for (platform, python), result in zip(targets, results, strict=True):
        verdict = f"FAILED\n{result.stderr}" if result.returncode else "ok"
        print(f"{platform}, Python {python}: {verdict}")
    return int(any(result.returncode for result in results))


if __name__ == "__main__":
    sys.exit(main())
