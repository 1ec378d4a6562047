//! Task graphs. Submit tasks in program order, and say what each reads and writes. The result is that of running them
//! one by one, while independent tasks overlap and data is copied to wherever it is needed.
//!
//! ```
//! use tutti_flow::{Context, Op};
//!
//! let (mut values, mut total) = ([1, 2, 3], [0]);
//! Context::run(|flow| {
//!     let (values, total) = (flow.data("values", &mut values), flow.data("total", &mut total));
//!     flow.task("double", values.read_write()).parallel_for(3, |_, value| *value *= 2)?;
//!     for at in 0..3 {
//!         flow.task("add", (values.read(), total.relaxed(Op::Sum)))
//!             .on_host(move |(values, mut part)| part[0] += values[at])?;
//!     }
//!     Ok(())
//! })?;
//! assert_eq!((values, total), ([2, 4, 6], [12]));
//! # Ok::<(), tutti_flow::Error>(())
//! ```
//!
//! Start at [`Context`] and [`Task`].

// `api` is what users call. `plan` turns each task into steps on blocks of memory, with the copies and merges that it
// needs. `run` orders steps by their blocks, and runs them on threads or through `gpu`.
mod api;
mod error;
mod gpu;
mod plan;
mod region;
mod run;

use tutti_base::sync::lock;

pub use api::{
    Accesses, Anywhere, Arguments, Config, Context, Data, Extent, Grid, Indices, Outcome, Peers, Read,
    Recording, Reducer, Relaxed, Task, Token, Turn, Value, View, ViewMut, Write,
};
pub use error::{Error, ErrorKind, Result};
pub use gpu::{Kernel, Launch, Stream, release_memory};
pub use tutti::{Element, Host, Op};

/// Where a task runs, and where a copy of some data lies. A task may match on it: it will gain no variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// A pool of threads, and host memory.
    Host,
    /// The primary context of the GPU with this CUDA ordinal.
    Gpu(usize),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Host => f.write_str("the host"),
            Self::Gpu(ordinal) => write!(f, "GPU {ordinal}"),
        }
    }
}

/// A list that is usually short, and then takes no allocation.
type Few<T> = smallvec::SmallVec<[T; 4]>;
