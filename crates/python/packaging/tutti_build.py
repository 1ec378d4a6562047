"""The build backend: maturin's, after staging the `tutti` command and the drop-in library for the wheel to carry.

PROFILE=dev takes cargo's quick build. KERNELS names a folder from `tutti kernels`, which it carries too.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-untyped]

STAGED = Path(__file__).parent / "staged"
PROFILE = os.environ.get("PROFILE", "release")
# Beside lib/, it could be taken for NVIDIA's.
PLACES = {"tutti": "scripts/tutti", "libnccl.so": "data/lib/tutti/libnccl.so.2"}

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

Settings = Mapping[str, Any] | None


def stage() -> dict[str, Any]:
    """Returns the settings that make maturin use the same profile."""
    # With all targets, the quick build is the one that the tests have made.
    what = ["--workspace", "--all-targets"] if PROFILE == "dev" else ["-p", "tutti-ccl-cli", "-p", "tutti-ccl-nccl"]
    command = ["cargo", "build", "--locked", "--profile", PROFILE, *what, "--message-format", "json-render-diagnostics"]
    messages = map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines())
    built = {Path(file).name: file for message in messages for file in message.get("filenames", [])}
    shutil.rmtree(STAGED, ignore_errors=True)
    for name, place in PLACES.items():
        subprocess.run(["install", "-Ds", built[name], STAGED / place], check=True)
    if kernels := os.environ.get("KERNELS"):
        shutil.copytree(kernels, STAGED / "data/share/tutti/kernels")
    # pip's builds are tagged for this machine alone unless they ask for more.
    return {"build-args": ["--profile", PROFILE, "--strip", "--auditwheel", "check", "--compatibility", "pypi"]}


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    return str(maturin.build_wheel(wheel_directory, stage() | dict(config_settings or {}), metadata_directory))


def build_editable(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    return str(maturin.build_editable(wheel_directory, stage() | dict(config_settings or {}), metadata_directory))


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    raise NotImplementedError("the wheel is built from the whole repository; install from that, or from its git URL")
