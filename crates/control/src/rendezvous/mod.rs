//! How processes find each other. They meet once, and then share memory if they are on one host, or know each other's
//! addresses if not.
//!
//! The first rank to take a host's local socket is the *root* there, and the others are its *clients*. So any absent rank
//! can be named, and a job on one host needs no network. If the id has an address, the root on that host also listens at
//! a [port], and the roots of other hosts send their clients there, and follow them.
//!
//! 1. Client and root prove to each other that they know the job's secret, in a [handshake].
//! 2. The client says who it is, and the root compares their settings.
//! 3. When all have come, the root sends them the shared memory, or else has each open its listeners.
//! 4. Each client says that it is ready, or sends its peer address. The root then says go, or sends all the peer addresses.
//!
//! A failure on any rank goes to the root in place of a message, and from the root to all.

mod client;
mod connection;
mod ended;
mod handshake;
mod host;
mod id;
mod join;
mod key;
mod launcher;
mod lobby;
mod message;
mod port;
mod root;

pub use ended::EndedRanks;
pub use id::UniqueId;
pub use join::{Met, Rendezvous, aborted_set_up, went_away};
pub use launcher::from_launcher;
pub use launcher::{Launched, launched};
use tutti_base::{Error, Result};
use tutti_plan::{MAX_RANKS, MOST_RANKS};

/// Checks the size of a communicator, which spans hosts only if its `id` has an address.
pub fn check_size(size: usize, id: Option<&UniqueId>) -> Result<()> {
    let (most, what) =
        if id.and_then(UniqueId::address).is_some() { (MOST_RANKS, "") } else { (MAX_RANKS, " on one host") };
    if !(1..=most).contains(&size) {
        return Err(Error::argument(format!("a communicator{what} has 1 to {most} ranks, not {size}")));
    }
    Ok(())
}
