//! What an engine adds to a wire, so that threads can wait for it.

use std::sync::Arc;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::{Direction, Lent};
use tutti_plan::Protocol;
use tutti_plan::p2p::Wire;

use crate::bootstrap::Window;
use crate::cluster::Awaited;

/// Sleeps until there may be news. It is called without the lock.
pub type Sleep = Box<dyn FnOnce()>;

/// One rank's way to all its peers, for buffers in memory of kind `P`. An error of any method has failed the communicator.
pub trait Link<P>: Wire<Lent<P>> + Send {
    /// Follows any use of the wire. It wakes whoever waits for that, and returns whether any part of a frame has moved.
    fn flush(&mut self) -> Result<bool>;

    /// Moves the data of large messages on, and returns whether any has moved.
    fn progress_bulk(&mut self) -> Result<bool>;

    /// A count that grows whenever anything moves to or from a peer.
    fn activity(&self, peer: usize) -> u64;

    /// Comes before the last look of a thread that may then sleep.
    fn announce_sleep(&mut self) {}

    /// Follows that look, if nothing has moved.
    fn sleep(&mut self, longest: Duration) -> Sleep;

    /// Ends the sleep of this rank's threads.
    fn wake_sleepers(&mut self);

    /// Lets go of every buffer for good.
    fn close(&mut self);

    /// Across hosts, the state of what a transfer needs from a peer.
    fn awaited(&mut self, peer: usize, _: Direction, _is_bulk: bool) -> Awaited {
        Awaited::without_connection(peer)
    }

    /// Lets transfers on a window go direct.
    fn adopt(&mut self, _: &Arc<Window>) {}

    /// How the latest large message of one kind has travelled.
    fn bulk_protocol(&self, _: Direction, _peer: usize) -> Protocol {
        Protocol::Staged
    }
}
