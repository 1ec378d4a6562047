"""Compiles the CUDA program in a folder for the CPU, into the named file there. In `checked.so`, each access calls a hook."""

import fcntl
import re
import subprocess
import sys
from pathlib import Path

STRING = r'"(?:[^"\\]|\\.)*"'
ASM = re.compile(rf"\basm(?:\s+volatile)?\s*\(((?:\s*{STRING})+)((?:{STRING}|[^;])*)\)\s*;")
KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((?:[^()]|\([^()]*\))*\)\s*)?(\w+)")
ENTRY = """
extern "C" __attribute__((visibility("default")))
void* stand_in_entry_NAME(void* stand_in_copy, void** stand_in_arguments) {
  USING
  return stand_in::enter(NAME, stand_in_copy, stand_in_arguments);
}
"""


def as_call(statement: re.Match[str]) -> str:
    """Turns inline PTX into a call of its function in `device.h`, with any address first."""
    text = "".join(piece[1:-1] for piece in re.findall(STRING, statement[1]))
    if not text:
        return ";"
    operands = [operand.rstrip(" \n,:") for operand in re.split(STRING, statement[2])[1:]]
    addresses = [f"::ptx::At{{{operands[int(number)]}}}" for number in re.findall(r"\[%(\d+)\]", text)]
    values = [operands[int(number)] for number in re.findall(r"(?<![\[%])%(\d+)", text)]
    arguments = ", ".join([f'::ptx::Text{{"{text}"}}', *addresses, *values])
    return f"::ptx::{re.split('[. ;]', text)[0]}({arguments});"


def build(library: Path) -> None:
    folder = library.parent
    main, *options = (folder / "options").read_text().splitlines()
    arch = next((option.split("_")[1] for option in options if option.startswith("-arch")), None)
    target = [f"-D__CUDA_ARCH__={arch}0", "-D__CUDACC_RTC__"] if arch else ["-D__AMDGCN__"]
    macros = [option for option in options if option.startswith("-D")] + target
    expand = ["c++", "-E", "-nostdinc", "-I.", "-x", "c++", "-std=c++17", "-w", *macros, main]
    source = subprocess.run(expand, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    source = re.sub(r"extern\s+(__shared__[^;[]*)\[\s*\]", r"\1[1 << 16]", source)
    using = "".join(f"using namespace {name}; " for name in set(re.findall(r"^namespace (\w+) {", source, re.MULTILINE)))
    entries = "".join(ENTRY.replace("USING", using).replace("NAME", name) for name in KERNEL.findall(source))
    (folder / "module.cpp").write_text('#include "device.h"\n' + ASM.sub(as_call, source) + entries)
    flags = ["-std=c++17", "-O1", "-fno-inline-functions-called-once", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
    # Unique symbols would give two copies of a module the same variables.
    flags += ["-fPIC", "-fno-gnu-unique", "-fno-exceptions", "-fno-asynchronous-unwind-tables", f"-I{Path(__file__).parent}"]
    if library.name == "checked.so":
        flags += ["-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"]
    subprocess.run(["c++", *flags, *target, "-c", "module.cpp"], cwd=folder, check=True)
    subprocess.run(["c++", "-shared", "-Wl,-Bsymbolic", "module.o", "-o", "draft"], cwd=folder, check=True)
    (folder / "draft").rename(library)


library = Path(sys.argv[1])
with (library.parent / "options").open() as lock:
    fcntl.flock(lock, fcntl.LOCK_EX)
    if not library.exists():
        build(library)
