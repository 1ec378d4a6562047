//! Which messages a receive takes, and what it learns of the one that it has.

use tutti_plan::DType;
use tutti_plan::p2p::{Envelope, Selector};

/// The rank that a receive or a probe takes a message from. A `usize` converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Any rank, as with `MPI_ANY_SOURCE`.
    Any,
    /// That rank.
    Rank(usize),
}

impl From<usize> for Source {
    #[inline]
    fn from(rank: usize) -> Self {
        Self::Rank(rank)
    }
}

/// The tag that a receive or a probe takes a message with. A `u32` converts to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Any tag, as with `MPI_ANY_TAG`.
    Any,
    /// That tag. A plain send and a plain receive have 0.
    Is(u32),
}

impl From<u32> for Tag {
    #[inline]
    fn from(tag: u32) -> Self {
        Self::Is(tag)
    }
}

pub(super) fn selector(source: Source, tag: Tag) -> Selector {
    Selector {
        source: if let Source::Rank(rank) = source { Some(rank) } else { None },
        tag: if let Tag::Is(tag) = tag { Some(tag) } else { None },
    }
}

/// What is known of a message. Any other call's status has its own rank, and zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// The tag that it was sent with.
    pub tag: u32,
    /// Its elements. A probe knows no output's type, so it counts in `dtype`.
    pub count: usize,
    /// What its elements are made of. For a struct, that is bytes.
    pub dtype: DType,
}

impl Status {
    pub(super) fn of_rank(source: usize) -> Self {
        Self { source, tag: 0, count: 0, dtype: DType::U8 }
    }

    /// That of a message whose elements have so many bytes, or else are of its `dtype`.
    #[inline]
    pub(super) fn of(envelope: Envelope, element_bytes: Option<usize>) -> Self {
        let dtype = envelope.signature.dtype().unwrap_or(DType::U8);
        let count =
            (envelope.bytes() as usize).checked_div(element_bytes.unwrap_or(dtype.size())).unwrap_or(0);
        Self { source: envelope.source, tag: envelope.tag, count, dtype }
    }
}
