"""Builds the extension module, the `tutti` command and the drop-in library with one run of cargo, and puts them in the wheel.

PROFILE=dev takes cargo's quick build. KERNELS names a folder from `tutti kernels`, which the wheel carries too, and
BACKENDS one with compiled backends for PyTorch.
"""

import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

HERE = Path(__file__).parent
PROFILE = os.environ.get("PROFILE", "release")
MODULE = "tutti/_native.abi3.so"


def build() -> dict[str, str]:
    """Returns the files that cargo has made, by name. They are those of `scripts/package`, or in the quick build of the tests."""
    targets = ["--lib", "--bins", "--tests"] if PROFILE == "dev" else []
    command = ["cargo", "build", "--locked", "--workspace", "--profile", PROFILE, *targets]
    output = subprocess.check_output([*command, "--message-format", "json-render-diagnostics"], text=True)
    messages = map(json.loads, output.splitlines())
    return {Path(file).name: file for message in messages for file in message.get("filenames", [])}


class Hook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel":
            raise NotImplementedError("the wheel is built from the whole repository; install from that, or from its git URL")
        built = build()
        staged = {name: HERE / "staged" / name for name in ["lib_native.so", "tutti", "libnccl.so"]}
        if version == "editable":
            staged["lib_native.so"] = HERE.parent / "python" / MODULE
        else:
            build_data["force_include"][str(staged["lib_native.so"])] = MODULE
        for name, place in staged.items():
            subprocess.run(["install", "-Ds", built[name], place], check=True)
        build_data["shared_scripts"][str(staged["tutti"])] = "tutti"
        # Beside lib/, it could be taken for NVIDIA's.
        build_data["shared_data"][str(staged["libnccl.so"])] = "lib/tutti/libnccl.so.2"
        if kernels := os.environ.get("KERNELS"):
            build_data["shared_data"][kernels] = "share/tutti/kernels"

        if backends := os.environ.get("BACKENDS"):
            for module in Path(backends).glob("*.so"):
                build_data["force_include"][str(module.resolve())] = f"tutti/distributed/compiled/{module.name}"
        # They need nothing but the C library, in the latest version that any of their symbols names.
        needs = (int(minor) for place in staged.values() for minor in re.findall(rb"\0GLIBC_2\.(\d+)", place.read_bytes()))
        build_data["tag"] = f"cp311-abi3-manylinux_2_{max(needs)}_{platform.machine()}"
        build_data["pure_python"] = False
