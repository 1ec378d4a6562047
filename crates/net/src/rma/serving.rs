//! The thread that answers other hosts' calls on a PE's parts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Contiguous, Zeroable};
use tutti_base::Result;
use tutti_base::op::{AtomicKind, Kind, PACKED, RmaOp, Strided};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_control::cluster::{Net, Purpose};

use super::{Load, Part, Request, RmaServer, span};
use crate::connection::{Connection, FrameHeader};
use crate::connections::{Connections, time_to_sleep};
use crate::transport::Bytes;

/// A caller's request, as far as it has come. Each takes two frames, and is then answered.
#[derive(Default)]
struct IncomingRequest {
    request: Vec<Request>,
    /// The frames that have come whole, and the rest of one that has begun.
    frames: u8,
    rest: Option<Bytes>,
    /// They are kept until the reply has been sent.
    part: Option<Arc<dyn Part>>,
    load: Option<Load>,
}

impl IncomingRequest {
    /// Goes on as far as it can.
    fn advance(&mut self, connection: &mut Connection, server: &RmaServer) -> Result<()> {
        connection.flush();
        while connection.is_flushed() {
            if self.frames == 2 {
                *self = Self::default();
            }
            if self.rest.is_none() {
                let Some(header) = connection.header() else { return Ok(()) };
                self.request.resize(1, Request::zeroed());
                self.rest = Some(if self.frames == 0 {
                    span(&mut self.request)
                } else {
                    self.prepare(server, header.len as usize)
                });
            }
            // SAFETY: it is the request's, or a load's within a part that is kept.
            if self.rest.take_if(|rest| unsafe { connection.body(rest) }).is_none() {
                return Ok(());
            }
            self.frames += 1;
            if self.frames == 2 {
                self.answer(connection)?;
                connection.flush();
            }
        }
        Ok(())
    }

    /// Looks the request's place up, and returns where its `len` bytes of data go.
    fn prepare(&mut self, server: &RmaServer, len: usize) -> Bytes {
        let Request { heap, offset, stride, count, element_bytes, atomic, .. } = self.request[0];
        let place = |part: &Arc<dyn Part>| {
            let all = part.addresses();
            let elements = Strided { first: all.start.wrapping_add(offset), stride };
            let (lowest, bytes) = RmaOp::copy(elements, elements, count, element_bytes).extent(elements);
            let must_pack = atomic < 0 && part.packer().is_some();
            (all.contains(&lowest)
                && bytes <= all.end - lowest
                && (!must_pack || count * element_bytes <= PACKED))
                .then(|| Load::new(elements, count, element_bytes, must_pack))
        };
        self.part =
            lock(&server.parts).get(&heap).cloned().or_else(|| lock(&server.teams).get(&heap)?.upgrade());
        self.load = self.part.as_ref().and_then(place);
        // No member asks outside the heap, as each has checked its call.
        self.load.as_ref().map_or(0..0, |load| load.bytes.start..load.bytes.start + len.min(load.bytes.len()))
    }

    fn answer(&mut self, connection: &mut Connection) -> Result<()> {
        let (Request { count, element_bytes, operand, expected, atomic, writes, .. }, mut header) =
            (self.request[0], FrameHeader::zeroed());
        // SAFETY: the load lies within the part, which is kept until the reply has been sent. The caller checked a word.
        unsafe {
            let (Some(part), Some(load)) = (&self.part, &mut self.load) else {
                connection.stop_reading("it asked for memory outside the heap");
                return Ok(());
            };
            if let Some(atomic) = AtomicKind::from_integer(atomic) {
                let word = RmaOp::copy(
                    Strided::contiguous(load.bytes.start),
                    Strided::contiguous(0),
                    count,
                    element_bytes,
                );
                let atomic = RmaOp { kind: Kind::Atomic, atomic, operand, expected, ..word };
                header.note = part.run(&atomic, writes != 0)?;
            } else {
                load.pack(writes != 0, part.packer())?;
                part.run(&RmaOp { count: 0, ..load.packing }, writes != 0)?;
            }
            connection.post(header, if atomic < 0 && writes == 0 { load.bytes.clone() } else { 0..0 });
        }
        Ok(())
    }
}

pub(super) fn serve(net: &Arc<Net>, server: &RmaServer) -> Result<()> {
    // The connections are dropped first, so they let go of what the requests keep.
    let mut requests = BTreeMap::<usize, IncomingRequest>::new();
    let mut connections = Connections::one_way(net.clone(), Purpose::Rma, false);
    let mut backoff = Backoff::default();
    while !server.is_closed.load(Relaxed) {
        net.callers(Purpose::Rma).into_iter().for_each(|peer| _ = requests.entry(peer).or_default());
        let mut has_moved = false;
        for (peer, incoming) in &mut requests {
            let connection = connections.to(*peer)?;
            let before = connection.moves;
            incoming.advance(connection, server).map_err(|error| net.fail(error))?;
            has_moved |= connection.moves != before;
        }
        let Some(mut poll_set) = time_to_sleep(&mut backoff, has_moved) else { continue };
        for peer in requests.keys() {
            let connection = connections.to(*peer)?;
            connection.watch(connection.is_flushed(), &mut backoff, &mut poll_set);
        }
        drop(poll_set.wait());
    }
    Ok(())
}
