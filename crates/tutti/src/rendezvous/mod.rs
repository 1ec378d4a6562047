//! How processes find each other. They meet once, at a local socket; from then on they share memory.

mod id;
mod launcher;
mod meeting;

pub use id::UniqueId;
pub(crate) use launcher::from_launcher;
pub use launcher::{Launched, launched};
pub(crate) use meeting::meet;
