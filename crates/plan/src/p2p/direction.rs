//! The two ends of a transfer.

#![expect(missing_docs, reason = "the names say it")]

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Receive, Self::Send];

    #[inline]
    pub fn is_send(self) -> bool {
        self == Self::Send
    }

    /// The sender's and the receiver's, given this end's and the other's.
    #[inline]
    pub fn sender_first<T>(self, own: T, other: T) -> (T, T) {
        if self.is_send() { (own, other) } else { (other, own) }
    }
}

/// One value for what is sent, and one for what is received.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerDirection<T> {
    pub send: T,
    pub receive: T,
}

impl<T> PerDirection<T> {
    #[inline]
    pub fn new(mut value: impl FnMut(Direction) -> T) -> Self {
        Self { send: value(Direction::Send), receive: value(Direction::Receive) }
    }
}

impl<T> Index<Direction> for PerDirection<T> {
    type Output = T;

    #[inline]
    fn index(&self, direction: Direction) -> &T {
        if direction.is_send() { &self.send } else { &self.receive }
    }
}

impl<T> IndexMut<Direction> for PerDirection<T> {
    #[inline]
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        if direction.is_send() { &mut self.send } else { &mut self.receive }
    }
}
