//! A message from a rank to itself through its network card, by which it learns whether that can reach some memory.

use std::io;
use std::time::Duration;

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::op::Direction;
use tutti_base::wait::Backoff;

use super::{Context, Worker};
use crate::transport::Bytes;

/// It includes the registration of the memory.
const LIMIT: Duration = Duration::from_secs(5);

/// The context has no transport that stays within the host.
///
/// # Safety
/// Both buffers must be lent until it returns, and have one size.
pub(crate) unsafe fn loop_back(context: Context, from: &Bytes, to: &Bytes) -> Result<()> {
    let [sender, receiver] = [Worker::new(context, None)?, Worker::new(context, None)?];
    let there = sender.connect(&receiver.address).doing("connect to the network card")?;
    let back = receiver.connect(&sender.address).doing("connect to the network card")?;
    let mut ends = [(&receiver, Direction::Receive, back, to), (&sender, Direction::Send, there, from)]
        .map(|end| (end, None, false));
    let mut backoff = Backoff::default();
    let outcome = (|| {
        while ends.iter().any(|(.., is_done)| !is_done) {
            for ((worker, direction, endpoint, bytes), request, is_done) in &mut ends {
                // SAFETY: the bytes are lent until the endpoints have been closed.
                *is_done =
                    *is_done || unsafe { worker.drive_message(request, *direction, (*endpoint, 0), bytes) }?;
                // The other end may need an answer from one that is done.
                worker.progress(&tutti_base::sync::lock(&worker.handle));
            }
            if backoff.waited() > LIMIT {
                return Err(io::ErrorKind::TimedOut.into());
            }
            backoff.pause();
        }
        io::Result::Ok(())
    })();
    let [(_, receive, _), (_, send, _)] = ends;
    // SAFETY: each is that worker's.
    unsafe {
        receiver.disconnect(back, receive.as_slice(), None.into_iter());
        sender.disconnect(there, &[], send.into_iter());
    }
    outcome.doing("pass GPU memory through the network card")
}

#[cfg(test)]
mod tests {
    use tutti_base::settings::Network;

    use super::*;

    #[test]
    fn the_bytes_arrive_and_a_receive_that_is_too_short_fails() {
        let context =
            Context::get("lo", Some(Network::Ucx), None).expect("the tests need UCX: see scripts/get-ucx");
        let mut given = Vec::from_iter((0..300_000).map(|at| (at % 251) as u8));
        let mut taken = vec![0xdd; given.len() + 1];
        let [from, to] = [&mut given, &mut taken].map(|bytes| bytes.as_mut_ptr().expose_provenance());
        // SAFETY: both vectors outlive the calls.
        unsafe {
            assert!(loop_back(context, &(from..from + 300_000), &(to..to + 100_000)).is_err());
            loop_back(context, &(from..from + 300_000), &(to..to + 300_000)).unwrap();
        }
        assert!(taken[..300_000] == given && taken[300_000] == 0xdd);
    }
}
