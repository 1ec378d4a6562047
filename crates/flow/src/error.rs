//! The error of a refused or failed task.

use std::fmt;
use std::sync::Arc;

/// The result of a call on a task graph.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a task's body may fail with.
pub(crate) type Cause = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A task or a call was refused. Nothing has changed, and the context still works.
    Refused,
    /// A place has no room for a task's data. The task was refused.
    OutOfMemory,
    /// A task returned an error, which is the [source](std::error::Error::source).
    Failed,
    /// A task panicked.
    Panicked,
    /// The machine lacks a GPU or NVRTC, or the system, the driver or a communicator reported an error. If Tutti did, that
    /// is the source.
    System,
}

/// An error whose message names the task and the data at fault.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
    spoiled: Vec<String>,
}

impl Error {
    /// What went wrong, broadly.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// For an error of [`Context::run`](crate::Context::run), or of finalizing: the names of the data whose memory is the caller's, and lacks its last value. It may hold an older one,
    /// or part of what a failed task wrote. All other data has been written back.
    pub fn spoiled_data(&self) -> &[String] {
        &self.spoiled
    }

    pub(crate) fn spoiling(self, spoiled: Vec<String>) -> Self {
        Self { spoiled, ..self }
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None, spoiled: Vec::new() }
    }

    pub(crate) fn refusal(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn caused(kind: ErrorKind, cause: Cause) -> Self {
        let plain = Self::new(kind, cause.to_string());
        Self { source: Some(cause.into()), ..plain }
    }

    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub(crate) fn in_task(self, name: &str) -> Self {
        self.about(format_args!("task `{name}`"))
    }
}

impl From<tutti::Error> for Error {
    fn from(error: tutti::Error) -> Self {
        let kind = match error.kind() {
            tutti::ErrorKind::InvalidArgument => ErrorKind::Refused,
            tutti::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::System,
        };
        Self::caused(kind, error.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// `main` and `unwrap` print this form, so it reads as the message does.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
