//! Which process this is, and whether another still lives.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::Result;
use crate::error::Doing;

pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel fills up to 256 bytes whole.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()))
        .doing("get random bytes")?;
    Ok(bytes)
}

/// Zero until first asked for, and again in the child of a fork.
static IDENTITY: AtomicU64 = AtomicU64::new(0);

/// A random name for this address space. Process ids repeat between containers.
pub fn identity() -> Result<u64> {
    static HOOK: Once = Once::new();
    extern "C" fn forget() {
        IDENTITY.store(0, Relaxed);
    }
    // SAFETY: the hook only stores to an atomic, which is allowed after a fork.
    HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget)) });
    let fresh = u64::from_ne_bytes(random()?) | 1;
    Ok(IDENTITY.compare_exchange(0, fresh, Relaxed, Relaxed).err().unwrap_or(fresh))
}

/// Whether this is the process with that identity, and not a child forked from it.
#[inline]
pub fn is(identity: u64) -> bool {
    IDENTITY.load(Relaxed) == identity
}

/// A static that starts afresh in a forked child, where the parent's may be locked for ever.
pub struct PerProcess<T>(AtomicPtr<(u64, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self, identity: u64) -> &T {
        loop {
            let seen = self.0.load(Acquire);
            // SAFETY: only leaked boxes are ever stored.
            if let Some((_, value)) = unsafe { seen.as_ref() }.filter(|(owner, _)| *owner == identity) {
                return value;
            }
            let _ = self.0.compare_exchange(
                seen,
                Box::leak(Box::new((identity, T::default()))),
                Release,
                Relaxed,
            );
        }
    }
}

/// The cores that this thread may run on, a bit for each.
pub fn allowed_cores() -> [u64; 16] {
    let Ok(set) = rustix::thread::sched_getaffinity(None) else { return [u64::MAX; 16] };
    std::array::from_fn(|word| (0..64).filter(|bit| set.is_set(64 * word + bit)).map(|bit| 1 << bit).sum())
}

fn record_lock(file: BorrowedFd<'_>, command: libc::c_int, byte: usize) -> std::io::Result<libc::flock> {
    // SAFETY: `flock` is plain integers.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_start, lock.l_len) = (libc::F_WRLCK as _, byte as _, 1);
    // SAFETY: both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(std::io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Shows others that this process lives, by locking a byte of a file that they share.
///
/// The kernel drops a record lock when its process ends or calls `exec`. Forked children do not inherit it, it is
/// seen across PID namespaces, and it takes no descriptor for each peer. It is also dropped when the process
/// closes *any* descriptor of that file.
pub fn show_presence(file: BorrowedFd<'_>, byte: usize) -> Result<()> {
    record_lock(file, libc::F_SETLK, byte).map(drop).doing("lock shared memory")
}

/// Whether the other process that locked this byte is known to be gone.
pub fn is_absent(file: BorrowedFd<'_>, byte: usize) -> bool {
    record_lock(file, libc::F_GETLK, byte).is_ok_and(|lock| i32::from(lock.l_type) == libc::F_UNLCK)
}

/// The id of the other process that has locked this byte. It is 0 for one in another PID namespace.
pub fn holder(file: BorrowedFd<'_>, byte: usize) -> Option<u32> {
    let lock = record_lock(file, libc::F_GETLK, byte).ok()?;
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock.l_pid as u32)
}

/// Raises the soft limit on open files, which is usually 1,024, as far as it may go, and returns it.
pub fn allow_more_files() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let most = limit.maximum.unwrap_or(u64::MAX).min(super::private::MOST_DESCRIPTORS as u64);
    match limit.current.unwrap_or(u64::MAX) {
        current
            if current < most
                && setrlimit(Resource::Nofile, Rlimit { current: Some(most), ..limit }).is_ok() =>
        {
            most
        }
        current => current,
    }
}
