//! Transfers: what one rank sends to one other, with no part for the rest.
//!
//! A *message* is what a send gives and a receive takes. A small one travels *eagerly*: at once, into memory that its receiver has
//! set aside, so its send does not wait for its receive. Any other is announced, and its data follows once it has been matched.
//!
//! - The [`Matcher`] pairs receives with messages, wherever the host does that.
//! - An [`Endpoint`] is one rank's side of the protocol, over any [`Wire`].
//! - A kernel has no tags, so it matches in order. [`EagerRings`] says where its eager messages lie.
//! - A [`Slice`] has the steps in which a large message's data travels within a host.

mod direction;
mod endpoint;
mod matcher;
mod rings;
mod slice;
mod wire;

pub use direction::{Direction, PerDirection};
pub use endpoint::{Endpoint, Progress, Stage, TransferId, Unequal};
pub use matcher::{Envelope, Matcher, Selector};
pub use rings::EagerRings;
pub use slice::{P2pPlace, P2pProtocol, P2pTuning, Slice, Step};
pub use wire::{Frame, FrameKind, Wire};

/// The bytes of the largest eager message. So many may also be on their way from one rank to another, in any number of messages.
pub const EAGER_LIMIT: u64 = 64 << 10;
