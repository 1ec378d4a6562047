//! One socket for chunks of long bodies.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::ptr::with_exposed_provenance_mut;

use rustix::net::{SendFlags, sendmsg};
use tutti_base::op::{Direction, PerDirection};
use tutti_base::os::poll::PollSet;
use tutti_control::cluster::tcp::{TcpSocket, or_nothing};

use crate::transport::Bytes;

/// The most chunks that go one way before the other has its turn.
const TURN: usize = 2;

#[derive(Default)]
pub(super) struct Stripe {
    pub(super) socket: Option<TcpSocket>,
    is_proven: bool,
    chunks: PerDirection<VecDeque<Bytes>>,
    pub(super) finished: PerDirection<usize>,
    pub(super) has_moved: bool,
    /// Why nothing more can go that way.
    endings: PerDirection<Option<String>>,
}

impl Stripe {
    /// # Safety
    /// The chunk must be lent whenever this makes progress, until it has finished.
    pub(super) unsafe fn push(&mut self, direction: Direction, chunk: Bytes) {
        self.chunks[direction].push_back(chunk);
    }

    fn wants(&self, direction: Direction) -> bool {
        !self.chunks[direction].is_empty() && self.endings[direction].is_none()
    }

    pub(super) fn has_chunks(&self) -> bool {
        Direction::BOTH.into_iter().any(|direction| self.wants(direction))
    }

    /// Whether it is still connecting, which no poll tells all about.
    pub(super) fn is_new(&self) -> bool {
        self.socket.is_some() && !self.is_proven && self.has_chunks()
    }

    pub(super) fn trouble(&self) -> Option<io::Error> {
        self.endings.send.clone().or_else(|| self.endings.receive.clone()).map(io::Error::other)
    }

    /// Adds exactly one entry.
    pub(super) fn watch(&self, poll_set: &mut PollSet) {
        match self.socket.as_ref().filter(|_| self.has_chunks()) {
            Some(socket) => {
                socket.watch_for(self.wants(Direction::Receive), self.wants(Direction::Send), poll_set)
            }
            None => poll_set.skip(),
        }
    }

    pub(super) fn progress(&mut self) {
        for direction in [Direction::Send, Direction::Receive] {
            if self.wants(direction) {
                self.endings[direction] = self.take_turn(direction).err().map(|why| why.to_string());
            }
        }
    }

    fn take_turn(&mut self, direction: Direction) -> io::Result<()> {
        for _ in 0..TURN {
            let (Some(socket), Some(chunk)) = (&mut self.socket, self.chunks[direction].front_mut()) else {
                break;
            };
            // SAFETY: it was lent to `push`.
            let moved = unsafe {
                if direction.is_send() { write(socket, [chunk, &(0..0)]) } else { read(socket, chunk) }
            }?;
            self.has_moved |= moved > 0;
            self.is_proven = self.is_proven || socket.is_proven()?;
            chunk.start += moved;
            if chunk.start < chunk.end {
                break;
            }
            self.chunks[direction].pop_front();
            self.finished[direction] += 1;
        }
        Ok(())
    }
}

/// # Safety
/// The parts must be lent.
pub(super) unsafe fn write(socket: &mut TcpSocket, parts: [&Bytes; 2]) -> io::Result<usize> {
    if !socket.flush() || !socket.is_proven()? {
        return Ok(0);
    }
    let slice = |part: &Bytes| match part.len() {
        0 => IoSlice::new(&[]),
        len => {
            // SAFETY: it is lent.
            IoSlice::new(unsafe { std::slice::from_raw_parts(with_exposed_provenance_mut(part.start), len) })
        }
    };
    or_nothing(
        sendmsg(&*socket, &parts.map(slice), &mut Default::default(), SendFlags::NOSIGNAL)
            .map_err(Into::into),
    )
}

/// # Safety
/// The buffer must be lent.
pub(super) unsafe fn read(socket: &mut TcpSocket, into: &Bytes) -> io::Result<usize> {
    // SAFETY: it is lent, and only the kernel sees the slice.
    socket
        .read(unsafe { std::slice::from_raw_parts_mut(with_exposed_provenance_mut(into.start), into.len()) })
}
