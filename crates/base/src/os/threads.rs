//! What Linux tells of this process's threads.

use std::fs::{read_dir, read_to_string};

/// The threads that Tutti starts for itself, and that run none of its user's calls.
const SERVICES: [&str; 8] = [
    "tutti-monitor",
    "tutti-progress",
    "tutti-worker",
    "tutti-proxy",
    "tutti-heap",
    "tutti-queue",
    "tutti-launcher",
    "tutti-importer",
];

/// The kernel's number for a thread.
pub type ThreadId = i32;

pub fn current() -> ThreadId {
    rustix::thread::gettid().as_raw_nonzero().get()
}

/// All threads, unless `/proc` is missing.
pub fn all() -> Option<Vec<ThreadId>> {
    read_dir("/proc/self/task").ok()?.map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

fn read(thread: ThreadId, file: &str) -> String {
    read_to_string(format!("/proc/self/task/{thread}/{file}")).unwrap_or_default()
}

pub fn is_service(thread: ThreadId) -> bool {
    SERVICES.contains(&read(thread, "comm").trim_end())
}

/// Whether it is known to sleep until another thread wakes it, as in a join or on a condition variable. A plain `FUTEX_WAIT`
/// is on memory that other processes share, so any of those could.
pub fn waits_for_a_thread(thread: ThreadId) -> bool {
    let call = read(thread, "syscall");
    match Vec::from_iter(call.split(' '))[..] {
        [number, _, operation, _, timeout, ..] => {
            number.parse() == Ok(libc::SYS_futex) && operation != "0x0" && timeout == "0x0"
        }
        _ => false,
    }
}
