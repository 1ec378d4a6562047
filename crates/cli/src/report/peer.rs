//! Finding the machine's NCCL or RCCL.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// That on `LD_LIBRARY_PATH`, that of Python's wheels, or the system's. Tutti's own, which lies in a folder `tutti`, is no peer.
pub(super) fn find(is_amd: bool) -> Option<PathBuf> {
    let name = if is_amd { "librccl.so.1" } else { "libnccl.so.2" };
    let mut folders = Vec::from_iter(env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default()));
    for site in output_of("python3", &["-c", "import sys; print(*sys.path, sep='\\n')"]).lines() {
        folders.extend(["nvidia/nccl/lib", "torch/lib"].map(|folder| Path::new(site).join(folder)));
    }
    let cached = output_of("/sbin/ldconfig", &["-p"]);
    folders.extend(
        cached.lines().filter_map(|line| Some(Path::new(line.split_once(" => ")?.1).parent()?.to_owned())),
    );
    folders.push(Path::new(&env::var_os("ROCM_PATH").unwrap_or("/opt/rocm".into())).join("lib"));
    let files = folders.iter().filter(|folder| folder.is_absolute()).map(|folder| folder.join(name));
    files
        .filter_map(|file| file.canonicalize().ok())
        .find(|file| !file.parent().is_some_and(|folder| folder.ends_with("tutti")))
}

/// Nothing, if there is no such program.
fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default()
}
