//! What endpoints say to each other, and what carries it.

use super::{Direction, Envelope};
use crate::Signature;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum FrameKind {
    /// A message, with its data as the body. It costs credit.
    Eager,
    /// A message without its data: a request to send.
    Announce,
    /// The answer to that, once a receive has matched it: a clear to send.
    Clear,
    /// The data of a small message that has been cleared.
    Body,
    /// The data of a small message that was announced only for lack of credit, now that there is some.
    EagerBody,
    /// Gives back as much credit as its number says.
    Credit,
}

impl FrameKind {
    /// Each stands at its own value.
    pub const ALL: [Self; 6] =
        [Self::Eager, Self::Announce, Self::Clear, Self::Body, Self::EagerBody, Self::Credit];
}

/// A header, and for some kinds a body. Its other fields are those of its message's [`Envelope`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
#[expect(missing_docs, reason = "they are an envelope's")]
pub struct Frame {
    pub signature: Signature,
    pub number: u64,
    pub tag: u32,
    pub kind: FrameKind,
}

impl Frame {
    #[inline]
    pub(super) fn of(kind: FrameKind, Envelope { signature, number, tag, .. }: Envelope) -> Self {
        Self { signature, number, tag, kind }
    }

    #[inline]
    pub(super) fn envelope(&self, source: usize) -> Envelope {
        Envelope { source, tag: self.tag, signature: self.signature, number: self.number }
    }

    /// The size of its body.
    #[inline]
    pub fn body_bytes(&self) -> usize {
        let has_body = matches!(self.kind, FrameKind::Eager | FrameKind::Body | FrameKind::EagerBody);
        if has_body { self.signature.0[0] as usize } else { 0 }
    }
}

/// Carries one rank's frames, in order for each peer, and the data of its large messages. `B` is the buffer of a send or a receive.
///
/// No method waits. One that has not finished is called again for that peer with the same arguments.
pub trait Wire<B> {
    /// A peer that has begun to write to this rank, once for each.
    fn new_peer(&mut self) -> Option<usize>;

    /// Sends a frame, with its body from the start of a buffer. Once it returns true, they arrive even if this rank ends.
    fn write(&mut self, peer: usize, frame: &Frame, body: Option<&B>) -> bool;

    /// A peer's next frame. One of the next two must then take its body, even an empty one.
    fn read(&mut self, peer: usize) -> Option<Frame>;

    /// Puts that body at the start of a buffer that has room for it, and returns whether it is whole.
    fn read_body(&mut self, peer: usize, bytes: usize, into: &B) -> bool;

    /// Returns that body once it is whole.
    fn keep_body(&mut self, peer: usize, bytes: usize) -> Option<Vec<u8>>;

    /// Puts a body that was kept at the start of a buffer that has room for it.
    fn deliver(&mut self, body: &[u8], into: &B);

    /// Begins one end of a large message's data. Both ranks begin theirs in the same order, in which they also finish.
    fn start_bulk(&mut self, direction: Direction, peer: usize, envelope: &Envelope, buffer: &B);

    /// How many of those have finished.
    fn finished_bulk(&self, direction: Direction, peer: usize) -> u64;
}
