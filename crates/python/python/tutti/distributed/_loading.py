"""Finds the backend's module for this PyTorch: in the package, or else in the cache."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from tutti import UnavailableError, _native
from tutti.distributed._build import BuildError, build, module_name

SHIPPED = Path(__file__).with_name("compiled")


def cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tutti"
    return Path(os.environ.get("TUTTI_CACHE_DIR") or usual)


def find() -> Path:
    if (shipped := SHIPPED / module_name()).exists():
        return shipped
    try:
        module = build(cache())
    except BuildError as error:
        raise UnavailableError(str(error)) from None
    except OSError as error:
        raise UnavailableError(f"the backend cannot be kept in {cache()} ({error}); set TUTTI_CACHE_DIR") from None
    if any(status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022 for status in (cache().stat(), module.stat())):
        raise UnavailableError(f"other users could have changed {module}; set TUTTI_CACHE_DIR to a folder of your own")
    return module


@functools.cache
def backend() -> ModuleType:
    specification = importlib.util.spec_from_file_location("tutti.distributed._backend", find())
    assert specification
    ctypes.CDLL(_native.__file__, os.RTLD_GLOBAL)
    assert specification.loader
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module
