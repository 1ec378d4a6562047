//! The user's own files: the kernel cache, the tuning table and the key.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Our folder in the one that an `XDG_` variable names, or else in its usual place in the home.
pub fn user_folder(variable: &str, usual: &str) -> Option<PathBuf> {
    let path = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    Some(path(variable).or_else(|| Some(path("HOME")?.join(usual)))?.join("tutti"))
}

/// Writes a file by a rename, so that readers find the old one or the new, whole.
pub fn replace(file: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    publish(file, contents, mode, |draft| fs::rename(draft, file))
}

/// Writes a file that readers find whole or not at all. Of several writers, on any hosts, the first wins.
pub fn create(file: &Path, contents: &[u8], mode: u32) -> io::Result<()> {
    publish(file, contents, mode, |draft| fs::hard_link(draft, file))
}

fn publish(
    file: &Path,
    contents: &[u8],
    mode: u32,
    place: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let unique = u64::from_ne_bytes(super::process::random().map_err(io::Error::other)?);
    let draft = file.with_extension(format!("{unique:x}"));
    // It is closed before it is placed, since only that sends it to a file server.
    let written = File::options().write(true).create_new(true).mode(mode).open(&draft)?.write_all(contents);
    let placed = written.and_then(|()| place(&draft));
    let _ = fs::remove_file(&draft);
    placed
}

/// What a folder holds, or nothing if it cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
