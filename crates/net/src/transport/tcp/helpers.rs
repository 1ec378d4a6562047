//! Threads that move stripes beside the one that makes a call. The kernel copies a socket's data in its caller's time, so that is what
//! limits TCP on a fast path.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};

use tutti_base::os::process;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_control::cluster::Net;

use super::Stripe;

#[derive(Default)]
struct Jobs {
    waiting: Mutex<Vec<Arc<Mutex<Stripe>>>>,
    /// Their number, for a look without the lock, and that of those which have not finished.
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    is_closed: AtomicBool,
}

impl Jobs {
    /// Returns whether there was one.
    fn do_one(&self) -> bool {
        if self.unclaimed.load(Acquire) == 0 {
            return false;
        }
        let job = lock(&self.waiting).pop().inspect(|_| _ = self.unclaimed.fetch_sub(1, Relaxed));
        job.map(|stripe| lock(&stripe).progress())
            .inspect(|()| _ = self.unfinished.fetch_sub(1, Release))
            .is_some()
    }

    fn serve(&self) {
        let mut backoff = Backoff::default();
        while !self.is_closed.load(Relaxed) {
            if self.do_one() {
                backoff.reset();
            } else if !backoff.keeps_polling() {
                thread::park();
                backoff.reset();
            }
        }
    }
}

/// They start when there is first work for them. One thread at a time hands them some.
pub(crate) struct Helpers {
    count: usize,
    jobs: Arc<Jobs>,
    threads: OnceLock<Vec<JoinHandle<()>>>,
}

impl Helpers {
    /// They take only cores that the host's ranks leave free, and at most half of those.
    pub(crate) fn new(net: &Net) -> Self {
        let members = &net.control().member_list;
        let allowed = process::allowed_cores().iter().map(|word| word.count_ones() as usize).sum();
        let cores = (members.cores() / (2 * members.size())).min(allowed).min(super::stripes(net));
        Self { count: cores.saturating_sub(1), jobs: Arc::default(), threads: OnceLock::new() }
    }

    /// Gives each stripe a turn, and waits for all. The caller takes any that no helper has.
    pub(super) fn progress(&self, stripes: Vec<Arc<Mutex<Stripe>>>) {
        let (jobs, count) = (&self.jobs, stripes.len());
        if count < 2 || self.count == 0 {
            return stripes.iter().for_each(|stripe| lock(stripe).progress());
        }
        let start = |jobs: Arc<Jobs>| {
            thread::Builder::new().name("tutti-socket".to_owned()).spawn(move || jobs.serve()).ok()
        };
        let threads =
            self.threads.get_or_init(|| (0..self.count).filter_map(|_| start(jobs.clone())).collect());
        jobs.unfinished.store(count, Relaxed);
        let mut waiting = lock(&jobs.waiting);
        *waiting = stripes;
        jobs.unclaimed.store(count, Release);
        drop(waiting);
        threads.iter().take(count - 1).for_each(|helper| helper.thread().unpark());
        while jobs.do_one() {}
        let mut backoff = Backoff::default();
        while jobs.unfinished.load(Acquire) != 0 {
            backoff.pause();
        }
    }
}

impl Drop for Helpers {
    fn drop(&mut self) {
        self.jobs.is_closed.store(true, Relaxed);
        for helper in self.threads.take().into_iter().flatten() {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}
