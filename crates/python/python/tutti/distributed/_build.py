"""Compiles the backend. PyTorch's classes change with every release, so each version needs a module of its own.

As a program, it compiles the module for its own interpreter's PyTorch into the folder that it is given.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

SOURCES = Path(__file__).with_name("backend")
OLDEST = "2.10"


class BuildError(Exception):
    """Its message names the cure."""


def module_name() -> str:
    """It tells apart all that the module was compiled for."""
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.compiled_with_cxx11_abi()}".encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"torch-{torch.__version__}-{digest.hexdigest()[:12]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def cuda_flags() -> list[str]:
    """Those for following PyTorch's GPU allocator. Its headers need CUDA's, which its wheels bring, or else a toolkit has."""
    packages, toolkit = Path(torch.__file__).parents[1], Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    folders = [*packages.glob("nvidia/*/include"), packages / "triton/backends/nvidia/include", toolkit / "include"]
    headers = "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h"
    if not torch.version.cuda or not all(any((folder / header).exists() for folder in folders) for header in headers):
        return []
    return ["-DTUTTI_HAS_CUDA_HEADERS", *(f"-isystem{folder}" for folder in folders), "-lc10_cuda"]


def command(output: Path) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    of_torch, of_python = Path(torch.__file__).parent, Path(sysconfig.get_path("include"))
    cure = f"or install a wheel that `TORCH={sys.executable} scripts/package DIR` has made"
    # It compares as a version.
    if torch.__version__ < OLDEST:
        raise BuildError(f"the backend needs PyTorch {OLDEST} or later, and this is {torch.__version__}")
    if not shutil.which(compiler[0]):
        raise BuildError(f"the backend is compiled on first use, and there is no `{compiler[0]}`; install g++, set CXX, {cure}")
    if not (of_python / "Python.h").exists():
        raise BuildError(f"the backend is compiled on first use, and {of_python} has no Python.h; install python3-dev, {cure}")
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-s", "-DNDEBUG"]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-isystem{folder}" for folder in (of_torch / "include", of_python)]
    # The C API's functions stay open, for `tutti._native` to provide.
    libraries = [f"-L{of_torch / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", *cuda_flags()]
    return [*compiler, *flags, str(SOURCES / "module.cpp"), *libraries, "-o", str(output)]


def build(folder: Path) -> Path:
    """Returns the module in a folder. Of all the processes that find none, one compiles it and the others wait."""
    module = folder / module_name()
    if module.exists():
        return module
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with module.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not module.exists():
            # Hosts that share the folder may not share its locks.
            draft = module.with_suffix(f".{os.uname().nodename}.draft")
            arguments = command(draft)
            print(f"tutti: compiling the backend for PyTorch {torch.__version__}, once; it takes a minute", file=sys.stderr)
            run = subprocess.run(arguments, check=False, capture_output=True, text=True, errors="replace")
            if run.returncode:
                raise BuildError(f"the backend did not compile; it needs C++20, as g++ 11 has:\n{run.stderr[:6000]}")
            draft.chmod(0o755)
            draft.rename(module)
    return module


if __name__ == "__main__":
    build(Path(sys.argv[1]))
