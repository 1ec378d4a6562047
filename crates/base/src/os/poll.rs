//! Sleeping until descriptors have news.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::Result;
use crate::error::Doing;

/// What a thread is about to sleep for. It borrows nothing, so the thread can let go of its locks first; a descriptor
/// that is closed meanwhile only ends the sleep early, or late.
pub struct PollSet {
    descriptors: Vec<libc::pollfd>,
    longest: Duration,
}

impl PollSet {
    pub fn new(longest: Duration) -> Self {
        Self { descriptors: Vec::new(), longest }
    }

    pub fn add(&mut self, descriptor: &impl AsFd, is_readable: bool, is_writable: bool) {
        let events = (libc::POLLIN * i16::from(is_readable)) | (libc::POLLOUT * i16::from(is_writable));
        self.descriptors.push(libc::pollfd { fd: descriptor.as_fd().as_raw_fd(), events, revents: 0 });
    }

    /// Takes the place of a descriptor that there is nothing to wait for on.
    pub fn skip(&mut self) {
        self.descriptors.push(libc::pollfd { fd: -1, events: 0, revents: 0 });
    }

    /// Ends whenever `other` would.
    pub(crate) fn include(&mut self, other: &Self) {
        self.descriptors.extend(&other.descriptors);
        self.at_most(other.longest);
    }

    /// Takes its own descriptors' part of the outcome of a poll that included it, and returns whether it was to end at once, or has news.
    pub(crate) fn is_over(&self, has_news: &mut impl Iterator<Item = bool>) -> bool {
        has_news
            .take(self.descriptors.len())
            .fold(self.longest.is_zero(), |is_over, has_news| is_over | has_news)
    }

    pub fn at_most(&mut self, time: Duration) {
        self.longest = self.longest.min(time);
    }

    /// How long it sleeps if no descriptor has news.
    pub fn longest(&self) -> Duration {
        self.longest
    }

    /// Sleeps, and returns whether each descriptor has news.
    pub fn wait(mut self) -> impl Iterator<Item = bool> {
        let descriptors = &mut self.descriptors;
        let millis = self.longest.as_millis() as i32;
        // SAFETY: it writes only within the list.
        unsafe { libc::poll(descriptors.as_mut_ptr(), descriptors.len() as _, millis) };
        self.descriptors.into_iter().map(|descriptor| descriptor.revents != 0)
    }
}

/// What one thread ends another's poll with.
pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map(Self).doing("make an eventfd")
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Forgets the rings so far, and lets the next end a poll.
    pub fn set(&self, poll_set: &mut PollSet) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
        poll_set.add(&self.0, true, false);
    }
}
