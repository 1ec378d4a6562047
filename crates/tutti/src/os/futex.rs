//! Sleeping on a word of memory that processes share.

use std::sync::atomic::AtomicU32;

use rustix::thread::futex::{self, Flags};

/// Sleeps if `word` holds `value`. It may return early, so callers check their condition again.
pub(crate) fn sleep(word: &AtomicU32, value: u32) {
    let _ = futex::wait(word, Flags::empty(), value, None);
}

pub(crate) fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), 1);
}
