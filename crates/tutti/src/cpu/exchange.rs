//! An uneven collective's exchange: a transfer to and from each peer.

use std::ops::Range;

use tutti_plan::Protocol;

use super::HostRank;
use super::board::Shared;
use super::links::{Links, Transfer};
use super::transfers::{Progress, drive};
use crate::Result;
use crate::api::{Exchange, Request};
use crate::job::overflow;

impl Exchange {
    /// The addresses of each rank's piece of the input, or of the output.
    ///
    /// # Safety
    /// The request's buffers must be lent, and its plan must have run if that counts the pieces.
    pub(super) unsafe fn pieces_of(
        &self,
        request: &Request,
        sends: bool,
        shared: Shared<'_>,
    ) -> Result<impl Fn(usize) -> Range<usize>> {
        let too_many =
            |rows| shared.job.control.fail_in(overflow(shared.me, sends, rows, shared.name()), shared.name());
        // SAFETY: passed on.
        let (buffer, spans) =
            (&self.buffers[usize::from(!sends)], unsafe { self.spans(request, sends) }.map_err(too_many)?);
        Ok(move |peer: usize| {
            let span = spans[peer];
            buffer.start + span.start as usize..buffer.start + (span.start + span.len) as usize
        })
    }
}

impl HostRank {
    /// Makes a call that has an exchange. Where the pieces are listed, it starts before the plan has met all ranks.
    ///
    /// # Safety
    /// As for [`Self::call`].
    #[inline(never)]
    pub(super) unsafe fn run_exchange(&mut self, request: &Request, exchange: &Exchange) -> Result<Protocol> {
        let is_listed = exchange.pieces.is_some();
        // SAFETY: passed on, and no transfer is left when this returns.
        let begun = unsafe {
            let early = if is_listed {
                self.job.control.check().and_then(|()| self.post_exchange(request, exchange))
            } else {
                Ok(())
            };
            early
                .and_then(|()| self.run(request))
                .and_then(|_| if is_listed { Ok(()) } else { self.post_exchange(request, exchange) })
        };
        begun.inspect_err(|_| self.links.give_up())?;
        let links = &mut self.links;
        drive((&self.job, self.rank, links.side), 50, |is_wary| {
            let moved = links.tend(is_wary)?;
            Ok(links.stall().map_or(Progress::Done, |stall| {
                if moved { Progress::Moved } else { Progress::Stalled(stall, false) }
            }))
        })?;
        Ok(links.protocol(Links::index(true, (self.rank + 1) % self.job.size())))
    }

    /// # Safety
    /// As for [`Self::call`].
    unsafe fn post_exchange(&mut self, request: &Request, exchange: &Exchange) -> Result<()> {
        let (shared, [input, output]) =
            (Shared { job: &self.job, me: self.rank, call: self.calls }, &exchange.buffers);
        let offer = self.links.offer(input, output);
        // SAFETY: passed on.
        unsafe {
            let (sent, received) =
                (exchange.pieces_of(request, true, shared)?, exchange.pieces_of(request, false, shared)?);
            // The copy to this rank itself comes last, while the first data is on its way.
            for peer in self.rounds.peers().chain([self.rank]) {
                for (sends, piece) in [(false, received(peer)), (true, sent(peer))] {
                    self.links.post(
                        Links::index(sends, peer),
                        Transfer::new(&request.call, piece, offer, output.len(), self.calls),
                    );
                }
            }
        }
        self.links.tend(false).map(drop)
    }
}
