//! Calls and transfers, as messages name them.

use std::fmt;

use tutti_plan::p2p::Direction;

/// A call, as messages name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CallName {
    pub on_gpu: bool,
    /// A collective's number, or what [`Self::of_transfer`] gave.
    pub number: u64,
}

impl CallName {
    /// A number that is above every collective's, and also holds the two ranks.
    pub fn of_transfer(me: usize, direction: Direction, peer: usize, ordinal: u64) -> u64 {
        Self::from(TransferName::new(me, direction, peer, ordinal, false)).number
    }

    /// The number of every one-sided call and wait on a heap. A collective inside a kernel adds its team's count to it.
    pub const OF_HEAP: u64 = 1 << 62;

    pub fn is_of_heap(self) -> bool {
        self.number >> 62 == 1
    }

    pub fn is_transfer(self) -> bool {
        self.number >> 63 == 1
    }

    /// Whether it is a receive from any rank.
    pub fn is_from_any(self) -> bool {
        self.number >> 62 == 3
    }

    /// Its name as a transfer, if it is one, with the numbers that `rename` gives its ranks.
    pub fn transfer(self, rename: impl Fn(usize) -> usize) -> Option<TransferName> {
        let [from, to] = [55, 48].map(|shift| rename((self.number >> shift & 127) as usize));
        let from = if self.is_from_any() { TransferName::ANY_RANK } else { from };
        self.is_transfer().then(|| TransferName { from, to, ordinal: self.ordinal(), on_gpu: self.on_gpu })
    }
}

/// Only the ranks of one host fit.
impl From<TransferName> for CallName {
    #[inline]
    fn from(TransferName { from, to, ordinal, on_gpu }: TransferName) -> Self {
        Self {
            on_gpu,
            number: 1 << 63 | (from.min(128) as u64) << 55 | (to as u64) << 48 | ordinal & ((1 << 48) - 1),
        }
    }
}

/// The name of a call, which has the number that [`Error::call`](crate::Error::call) gives.
pub trait Numbered: fmt::Display {
    fn ordinal(&self) -> u64;

    fn is_on_gpu(&self) -> bool;

    fn is_transfer(&self) -> bool;

    /// Its number among the host's collectives, if it is one. Those before it can finish even if it fails.
    fn place(&self) -> Option<u64> {
        None
    }
}

impl Numbered for CallName {
    fn is_on_gpu(&self) -> bool {
        self.on_gpu
    }

    fn is_transfer(&self) -> bool {
        Self::is_transfer(*self)
    }

    fn ordinal(&self) -> u64 {
        if self.is_transfer() || self.is_of_heap() { self.number & ((1 << 48) - 1) } else { self.number }
    }

    fn place(&self) -> Option<u64> {
        (!self.on_gpu && !self.is_transfer() && !self.is_of_heap()).then_some(self.number)
    }
}

impl fmt::Display for CallName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.on_gpu { "GPU " } else { "" };
        let ordinal = self.ordinal();
        if self.is_of_heap() {
            return match ordinal {
                0 => write!(f, "a {side}call on the heap"),
                _ => write!(f, "a team's collective {ordinal} in a kernel"),
            };
        }
        match self.transfer(|rank| rank) {
            Some(transfer) => transfer.fmt(f),
            None => write!(f, "{side}call {ordinal}"),
        }
    }
}

/// A transfer, as messages name it. Unlike a [`CallName`], it has room for the ranks of many hosts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TransferName {
    pub from: usize,
    pub to: usize,
    ordinal: u64,
    on_gpu: bool,
}

impl TransferName {
    /// The sender of a receive from any rank.
    pub const ANY_RANK: usize = usize::MAX;

    pub fn is_from_any(&self) -> bool {
        self.from == Self::ANY_RANK
    }

    /// A probe has the ordinal 0.
    #[inline]
    pub fn new(me: usize, direction: Direction, peer: usize, ordinal: u64, on_gpu: bool) -> Self {
        let (from, to) = direction.sender_first(me, peer);
        Self { from, to, ordinal, on_gpu }
    }
}

impl Numbered for TransferName {
    fn is_on_gpu(&self) -> bool {
        self.on_gpu
    }

    fn is_transfer(&self) -> bool {
        true
    }

    fn ordinal(&self) -> u64 {
        self.ordinal
    }
}

impl fmt::Display for TransferName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.on_gpu { "GPU " } else { "" };
        match *self {
            Self { from: Self::ANY_RANK, to, .. } => {
                write!(f, "rank {to}'s wait for a message from any rank")
            }
            Self { from, to, ordinal: 0, .. } => {
                write!(f, "rank {to}'s probe for a message from rank {from}")
            }
            Self { from, to, ordinal, .. } => {
                write!(f, "{side}transfer {ordinal} from rank {from} to rank {to}")
            }
        }
    }
}

/// Whatever a rank can wait in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AnyName {
    Call(CallName),
    Transfer(TransferName),
    SetUp,
}

impl AnyName {
    fn numbered(&self) -> Option<&dyn Numbered> {
        match self {
            Self::Call(name) => Some(name),
            Self::Transfer(name) => Some(name),
            Self::SetUp => None,
        }
    }
}

impl Numbered for AnyName {
    fn is_on_gpu(&self) -> bool {
        self.numbered().is_some_and(Numbered::is_on_gpu)
    }

    fn is_transfer(&self) -> bool {
        matches!(self, Self::Transfer(_))
    }

    fn ordinal(&self) -> u64 {
        self.numbered().map_or(0, Numbered::ordinal)
    }

    fn place(&self) -> Option<u64> {
        self.numbered()?.place()
    }
}

impl fmt::Display for AnyName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.numbered() {
            Some(name) => name.fmt(f),
            None => f.write_str("set-up"),
        }
    }
}
