//! What users call. It adds types and lifetimes to `plan`, which has neither.

/// Calls a macro for tuples of up to eight, with each part's type and index.
macro_rules! for_tuples {
    ($each:ident) => {
        $each!();
        $each!(A 0);
        $each!(A 0, B 1);
        $each!(A 0, B 1, C 2);
        $each!(A 0, B 1, C 2, D 3);
        $each!(A 0, B 1, C 2, D 3, E 4);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5, G 6);
        $each!(A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7);
    };
}
use for_tuples;

mod access;
mod collective;
mod context;
mod control;
mod data;
mod generated;
mod grid;
mod indices;
mod launch;
mod outside;
mod parallel_for;
mod reducer;
mod task;
mod view;

pub use access::{Accesses, Read, Relaxed, Turn, Write};
pub use collective::{Anywhere, Peers};
pub use context::{Config, Context, Recording};
pub use data::{Data, Token};
pub use grid::Grid;
pub use indices::{Extent, Indices};
pub use launch::{Arguments, Value};
pub use reducer::Reducer;
pub use task::{Outcome, Task};
pub use view::{View, ViewMut};
