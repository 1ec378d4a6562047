//! Safe wrappers over what Tutti needs from Linux. Nothing here has a name in any file system, so nothing is left
//! behind, however a process ends.

pub(crate) mod futex;
pub(crate) mod memory;
pub(crate) mod poll;
pub(crate) mod private;
pub(crate) mod process;
pub(crate) mod socket;

/// Our folder in the one that an `XDG_` variable names, or else in its usual place in the home.
pub(crate) fn user_folder(variable: &str, usual: &str) -> Option<std::path::PathBuf> {
    let path = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(std::path::PathBuf::from);
    Some(path(variable).or_else(|| Some(path("HOME")?.join(usual)))?.join("tutti"))
}
