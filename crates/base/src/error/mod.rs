//! The one error type.

pub mod encoded;
mod names;
mod source;

use std::fmt;

pub use names::{AnyName, CallName, Numbered, TransferName};
pub use source::Doing;
use source::Source;

/// The result of a Tutti call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad argument or setting. Unless it [is fatal](Error::is_fatal), nothing was written.
    InvalidArgument,
    /// A call at a time or in an order that is not allowed.
    InvalidUsage,
    /// This machine lacks something, such as a CUDA driver or NVRTC.
    Unavailable,
    /// Ranks disagree about a call or a setting.
    Mismatch,
    /// A rank's process ended while others needed it.
    Died,
    /// A rank dropped its communicator while others needed it.
    Left,
    /// A rank did not come in time.
    Timeout,
    /// A rank aborted the communicator, or its operator panicked.
    Aborted,
    /// The operating system refused a request.
    System,
    /// The CUDA driver or NVRTC refused a request.
    Cuda,
    /// The other ranks have shrunk the communicator without this one.
    LeftOut,
    /// The ranks that came to a shrink are too few to be sure that no others go on without them. The error's ranks are
    /// those that did not come: to go on anyway, pass them to `Communicator::shrink_without`.
    NoQuorum,
    /// The host, a GPU or a symmetric heap has too little memory left.
    OutOfMemory,
    // A new kind goes in `encoded::KINDS` too.
}

/// An error whose message names the cause and the ranks at fault. When a communicator fails, all its ranks get
/// the same one. If the system or the driver has refused, [`source`](std::error::Error::source) is their own error.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    ranks: Vec<usize>,
    call: Option<u64>,
    message: String,
    source: Option<Source>,
    is_fatal: bool,
}

impl Error {
    /// What went wrong, broadly.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks at fault, ascending. It is empty if the error is only the caller's.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }

    /// The number of the call that failed, from 1. Host calls and GPU calls are counted apart, and so are the
    /// transfers of each pair of ranks and the collectives that kernels make on each team.
    pub fn call(&self) -> Option<u64> {
        self.0.call
    }

    /// Whether the communicator has failed, so that every further call returns this error. Otherwise it is as it was.
    pub fn is_fatal(&self) -> bool {
        self.0.is_fatal
    }

    /// The `errno` with which the operating system has refused, on whichever rank.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.source.as_ref()?.os_code()
    }

    /// The `CUresult` with which the driver has refused, on whichever rank.
    pub fn raw_cuda_error(&self) -> Option<i32> {
        self.0.source.as_ref()?.cuda_code()
    }
}

// What Tutti's own crates make errors with.
#[doc(hidden)]
impl Error {
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            ranks: Vec::new(),
            call: None,
            message: message.into(),
            source: None,
            is_fatal: false,
        }))
    }

    /// The driver has refused with a `CUresult`.
    #[cold]
    pub fn of_cuda(code: i32, message: String) -> Self {
        const OUT_OF_MEMORY: i32 = 2;
        let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Cuda };
        Self::new(kind, message).caused_by(Source::cuda(code))
    }

    fn caused_by(mut self, source: Source) -> Self {
        self.0.source = Some(source);
        self
    }

    pub fn with_fatal(mut self, is_fatal: bool) -> Self {
        self.0.is_fatal = is_fatal;
        self
    }

    pub fn out_of_memory(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::OutOfMemory, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// Says why a rank's call is refused.
    #[cold]
    pub fn refusal(call: impl fmt::Display, rank: usize, why: impl fmt::Display) -> Self {
        Self::argument(format!("{call} on rank {rank}: {why}"))
    }

    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        self.0.message = format!("{subject}: {}", self.0.message);
        self
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidUsage, message)
    }

    pub fn blaming(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        self.0.ranks = ranks.into_iter().collect();
        self
    }

    pub fn in_call(mut self, call: impl Numbered) -> Self {
        self.0.call = Some(call.ordinal()).filter(|ordinal| *ordinal != 0);
        self.about(call)
    }

    /// One rank's own error, as all ranks should hear it.
    pub fn on_rank(mut self, rank: usize) -> Self {
        if self.0.ranks.is_empty() {
            self.0.message = format!("rank {rank}: {}", self.0.message);
            self.0.ranks = vec![rank];
        }
        self
    }

    /// The error of a further communicator, for a caller who knows its ranks as `parents`, and whose own has not failed.
    pub fn in_parent(mut self, parents: &[usize]) -> Self {
        let Details { ranks, message, .. } = &mut *self.0;
        for rank in &mut *ranks {
            if let Some(parent) = parents.get(*rank).filter(|parent| **parent != *rank) {
                *message += &format!(" (that is rank {parent} of the parent communicator)");
                *rank = *parent;
            }
        }
        ranks.sort_unstable();
        self.with_fatal(false)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// `main` and `unwrap` print this form, so it reads as the message does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_ref().map(Source::as_error)
    }
}
