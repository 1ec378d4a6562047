//! Transfers on their way to the GPU: described, queued by connection, and launched.

use std::mem::MaybeUninit;
use std::ops::Range;

use tutti_base::Result;
use tutti_base::op::Direction;
use tutti_base::op::{AllToAllLayout, RegistrationKey};
use tutti_base::op::{DevicePtr, Ptr};
use tutti_hal::Stream;
use tutti_plan::{P2pProtocol, Placement, Protocol, Tuning};

use crate::GpuRank;
use crate::abi::{Comm, Launch, P2pLaunch, Role, Split, Transfer};
use crate::attach::SharedResources;
use crate::compile::{ITEMS_PER_BLOCK, P2P_CAPACITIES, WIDE_P2P_SIZE};
use crate::launch::{EnqueuedOp, PASS_THROUGH_FROM};
use crate::shared_gpu::split_launch;

/// The most communicators whose transfers can progress together.
pub(crate) const MOST_COMMS: usize = P2P_CAPACITIES[P2P_CAPACITIES.len() - 1].1;
/// A transfer from this size on is worth wide blocks.
const WIDE_FROM: u64 = 2 << 20;

/// What a launch is asked to do. The copies need no connection, since both ends are in the launch.
#[derive(Default)]
pub(crate) struct Transfers {
    pub(crate) connected: Vec<Transfer>,
    pub(crate) copies: Vec<[Transfer; 2]>,
    /// Whether they are sends and receives. Those must all progress together, so no arrival barrier can hold them back.
    pub(crate) are_loose: bool,
}

impl EnqueuedOp<'_> {
    /// One end of a transfer of the present call, which has `bytes` of buffers on this side.
    fn end(
        &self,
        direction: Direction,
        peer: usize,
        buffer: &Range<usize>,
        key: RegistrationKey,
        bytes: usize,
    ) -> Transfer {
        let (rank, passes_through) = (self.op.rank, bytes >= PASS_THROUGH_FROM);
        Transfer {
            buffer: DevicePtr::new(buffer.start) + key.shifts[direction],
            bytes: buffer.len() as u64,
            kind: self.op.request.call.transfer_signature(0).0[1],
            key: key.id,
            // A receiver gives its address less its base, and the sender adds its own.
            base: if direction.is_send() {
                key.output_base
            } else {
                key.output_base.wrapping_sub(self.exposed.shifts_for(peer).output)
            },
            number: self.name().number,
            me: rank.rank as u8,
            peer: peer as u8,
            role: if direction.is_send() { Role::Send } else { Role::Receive },
            passes_through,
            discards: passes_through && rank.shared.shares_l2(),
            is_message: self.op.request.call.collective.is_transfer(),
            is_synchronous: self.op.request.matching.is_synchronous,
            ..Transfer::default()
        }
    }

    fn p2p_key(&mut self, input: &Range<usize>, output: &Range<usize>) -> Result<RegistrationKey> {
        let tuning = &self.op.rank.shared.tuning;
        let bytes = input.len().max(output.len()) as u64;
        let is_eager = self.op.request.call.collective.is_transfer() && tuning.eager.holds(bytes);
        if tuning.direct && !tuning.p2p.is_inline(bytes) && !is_eager {
            self.key(input, output, bytes)
        } else {
            Ok(RegistrationKey::default())
        }
    }

    /// Has a graph check the buffer of a receiving end that it exposes. Nobody else uses a sender's.
    fn note_alias_check(&mut self, end: &Transfer) {
        if self.capture.is_some() && end.role == Role::Receive && end.key == RegistrationKey::POINTERS.id {
            let output = end.buffer.addr()..end.buffer.addr() + end.bytes as usize;
            let checks = Vec::from_iter(
                self.exposed.checks(&(0..0), &output).filter(|check| !self.alias_checks.contains(check)),
            );
            self.alias_checks.extend(checks);
        }
    }

    /// Counts the present call, which is a send or a receive with this local rank, and describes it.
    pub(crate) fn transfer(&mut self, peer: usize) -> Result<Transfer> {
        self.number_transfer(peer)?;
        let request = &self.op.request;
        let buffer = request.buffer(request.direction());
        let key = self.p2p_key(buffer, buffer).map_err(|error| self.fail(error))?;
        let end = self.end(request.direction(), peer, buffer, key, buffer.len());
        self.note_alias_check(&end);
        Ok(end)
    }

    /// The transfers of the present call's exchange.
    pub(crate) fn all_to_all(&mut self, all_to_all: &AllToAllLayout) -> Result<Transfers> {
        let request = &self.op.request;
        let me = self.op.rank.rank;
        let ranks = self.op.rank.shared.node_group.size();
        let key = self.p2p_key(&all_to_all.buffers.send, &all_to_all.buffers.receive)?;
        let end = |direction, peer: usize| {
            let whole = &all_to_all.buffers[direction];
            let end = self.end(direction, peer, whole, key, whole.len());
            match &all_to_all.shards {
                Some(shards) => Transfer {
                    buffer: end.buffer + shards[direction][peer].start as usize,
                    bytes: shards[direction][peer].len,
                    ..end
                },
                None => {
                    let row = request.call.count * request.call.element_bytes();
                    Transfer { counts: request.start(direction), row, ..end }
                }
            }
        };
        let peers = (0..ranks).filter(|peer| *peer != me);
        let transfers = Transfers {
            connected: peers
                .flat_map(|peer| [(Direction::Send, peer), (Direction::Receive, peer)])
                .filter(|&(direction, peer)| {
                    let (from, to) = direction.sender_first(me, peer);
                    request.call.transfers_between(from, to)
                })
                .map(|(direction, peer)| end(direction, peer))
                .collect(),
            copies: vec![[end(Direction::Send, me), end(Direction::Receive, me)]],
            are_loose: false,
        };
        transfers.connected.iter().for_each(|end| self.note_alias_check(end));
        Ok(transfers)
    }
}

impl Transfers {
    /// The most blocks that one rank's launch of these has waiting.
    pub(crate) fn blocks(&self, SharedResources { tuning, .. }: &SharedResources) -> u64 {
        self.connected.iter().map(|end| tuning.p2p.channels_for(end.bytes)).sum::<u64>().min(tuning.channels)
    }

    /// Turns every transfer into a copy. Each connection must have both its ends here.
    pub(crate) fn fuse(mut self) -> Self {
        self.connected.sort_by_key(|end| {
            if end.role == Role::Send { (end.me, end.peer, 0) } else { (end.peer, end.me, 1) }
        });
        self.copies.extend(self.connected.as_chunks().0);
        Self { connected: Vec::new(), ..self }
    }
}

fn protocol_of(shared: &SharedResources, transfer: &Transfer) -> P2pProtocol {
    if is_eager(&shared.tuning, transfer) {
        return P2pProtocol::Inline;
    }
    shared.tuning.p2p.slice(transfer.bytes, 0).protocol(transfer.key, transfer.key)
}

fn is_eager(tuning: &Tuning, end: &Transfer) -> bool {
    end.is_message && tuning.eager.holds(end.bytes)
}

/// The most channels that an end uses.
fn channels_of(tuning: &Tuning, end: &Transfer) -> u64 {
    match end.counts {
        _ if is_eager(tuning, end) => tuning.eager.channels_for(end.bytes),
        DevicePtr::NULL => tuning.p2p.channels_for(end.bytes),
        _ => tuning.p2p.most_channels_for(end.bytes),
    }
}

/// The protocol of the largest transfer, if all goes as its rank hopes.
pub(crate) fn hoped_protocol(shared: &SharedResources, transfers: &Transfers) -> Protocol {
    transfers
        .connected
        .iter()
        .max_by_key(|end| end.bytes)
        .map_or(Protocol::Direct, |end| protocol_of(shared, end).protocol())
}

/// The end of a connection that a transfer is queued at. Senders come first, since they may have all the work.
fn queue_of(end: &Transfer) -> (bool, u8, u8, u8) {
    (end.role != Role::Send, end.comm, end.me, end.peer.wrapping_sub(end.me))
}

/// Launches transfers on the GPU of `rank`, and with them a collective's `header_exchange`. Their `comm` is an index into
/// `resources`.
pub(crate) fn launch(
    rank: &GpuRank,
    resources: &[&SharedResources],
    Transfers { mut connected, copies, are_loose }: Transfers,
    mut header_exchange: Option<Launch>,
    stream: Stream,
) -> Result<()> {
    let most = P2P_CAPACITIES[P2P_CAPACITIES.len() - 1].0;
    let mut launch = |connected: &mut [_], copies: &[_]| {
        launch_once(rank, resources, connected, copies, header_exchange.take(), are_loose, stream)
    };
    if connected.len() + 2 * copies.len() <= most {
        return launch(&mut connected, &copies);
    }
    // Both ends of a transfer give it the same turn, so ranks that cut their launches between turns cannot deadlock.
    connected.sort_by_key(queue_of);
    let turn = |(place, end): (usize, &Transfer)| {
        let (from, to) = if end.role == Role::Send { (end.me, end.peer) } else { (end.peer, end.me) };
        let node_group = &resources[usize::from(end.comm)].node_group;
        (
            (
                place,
                (node_group.size() + usize::from(to) - usize::from(from)) % node_group.size(),
                node_group.member_list.name,
            ),
            *end,
        )
    };
    let queues = connected.chunk_by(|a, b| queue_of(a) == queue_of(b));
    let mut turns: Vec<_> = queues.flat_map(|queue| queue.iter().enumerate().map(turn)).collect();
    turns.sort_by_key(|(turn, _)| *turn);
    let mut batch = Vec::new();
    for turn in turns.chunk_by(|a, b| a.0 == b.0) {
        if batch.len() + turn.len() > most {
            launch(&mut std::mem::take(&mut batch), &[])?;
        }
        batch.extend(turn.iter().map(|(_, end)| *end));
    }
    launch(&mut batch, &[])?;
    copies.chunks(most / 2).try_for_each(|copies| launch(&mut [], copies))
}

/// [`launch`], of no more than one kernel's argument holds.
fn launch_once(
    rank: &GpuRank,
    resources: &[&SharedResources],
    connected: &mut [Transfer],
    copies: &[[Transfer; 2]],
    header_exchange: Option<Launch>,
    are_loose: bool,
    stream: Stream,
) -> Result<()> {
    let count = connected.len() + 2 * copies.len();
    let fits = |(transfers, comms): &(usize, usize)| count <= *transfers && resources.len() <= *comms;
    let (Some(size), 1..) = (P2P_CAPACITIES.iter().position(fits), count) else { return Ok(()) };
    let is_wide = size <= WIDE_P2P_SIZE
        && connected.iter().any(|end| end.bytes >= WIDE_FROM)
        && resources.iter().all(|shared| shared.placement == Placement::OwnGpu);
    let (size, kernel) = match rank.kernels.wide_p2p {
        Some(wide) if is_wide => (WIDE_P2P_SIZE, wide),
        _ => (size, rank.kernels.p2p[size]),
    };
    let mut table = Vec::with_capacity(P2P_CAPACITIES[size].0);
    let mut items = 0;
    let mut enter = |queue: &[Transfer], queued: usize, channels: u64| {
        table.push(Transfer {
            first_item: items,
            channels: channels as u16,
            queued: queued as u16,
            ..queue[0]
        });
        items += channels as u32;
        table.extend(queue[1..].iter().map(|end| Transfer { first_item: items, ..*end }));
    };
    connected.sort_by_key(queue_of);
    let shared = |end: &Transfer| resources[usize::from(end.comm)];
    let mut rounds = 0;
    let mut queues = 0;
    let mut ranks = Vec::new();
    for queue in connected.chunk_by(|a, b| queue_of(a) == queue_of(b)) {
        let tuning = &shared(&queue[0]).tuning.p2p;
        let shared = shared(&queue[0]);
        let channels = |end| channels_of(&shared.tuning, end);
        enter(queue, queue.len(), queue.iter().map(channels).max().unwrap_or(1));
        if shared.comm.is_time_sliced {
            rounds = rounds.max(
                queue.iter().map(|end| tuning.slice(end.bytes, 0).rounds(protocol_of(shared, end))).sum(),
            );
            queues += 1;
        }
        if !ranks.contains(&(queue[0].comm, queue[0].me)) {
            ranks.push((queue[0].comm, queue[0].me));
        }
    }
    // Blocks that wait must all be resident, so the launch keeps within the share of one communicator's ranks.
    let share = |(index, shared): (usize, &&SharedResources)| {
        shared.tuning.channels.min(if are_loose { shared.room_to_wait() } else { u64::MAX }) as usize
            * ranks.iter().filter(|(comm, _)| usize::from(*comm) == index).count()
    };
    let budget = resources.iter().enumerate().map(share).max().filter(|blocks| *blocks > 0);
    for [sender, receiver] in copies {
        let tuning = &shared(sender).tuning.p2p;
        let most =
            if budget.is_some() { tuning.channels.into() } else { (4096 / copies.len() as u64).max(32) };
        let channels = sender.bytes.min(receiver.bytes).div_ceil(tuning.least_share.into()).clamp(1, most);
        enter(&[Transfer { role: Role::Local, ..*sender }, *receiver], 1, channels);
    }
    let limit = || {
        let ranks = copies.iter().flatten().fold(0u128, |ranks, end| ranks | 1 << end.me).count_ones();
        (resources[0].max_blocks as usize).saturating_mul(ranks as usize)
    };
    let workers =
        (items as usize).min(budget.unwrap_or_else(limit)).max((items as usize).div_ceil(ITEMS_PER_BLOCK));
    let blocks = workers + usize::from(header_exchange.is_some());

    // Each peer may wake the stream once more than there are rounds. The last launch polls for whatever is left.
    let is_one_rank = resources.len() == 1 && table.iter().all(|end| end.me == table[0].me);
    let pauses = if is_one_rank && rounds > 0 { (rounds + queues / 2).min(4096) } else { 0 };
    let doorbell = resources[0].comm.doorbell(table[0].me.into());
    table.resize(P2P_CAPACITIES[size].0, Transfer::default());
    let comm = |index| resources.get(index).map_or(Comm::default(), |shared: &&SharedResources| shared.comm);
    let comms: Vec<_> = (0..P2P_CAPACITIES[size].1).map(comm).collect();
    let launch_part = |split: Split| {
        let launch = P2pLaunch {
            header_exchange: header_exchange.map_or(MaybeUninit::zeroed(), MaybeUninit::new),
            first_items: std::array::from_fn(
                |at| if at < count { table[at].first_item as u16 } else { u16::MAX },
            ),
            transfers: count as u32,
            items,
            exchanges_headers: header_exchange.is_some(),
            split,
        };
        let arguments = [(&raw const launch).cast(), comms.as_ptr().cast(), table.as_ptr().cast()];
        // SAFETY: each transfer names only a request's lent buffers. The lists are as long as the kernel's, and the status blocks are pinned.
        unsafe {
            if split.has_next {
                stream.clear_word(rank.device, doorbell)?;
            }
            tutti_hal::launch(rank.device, kernel, [blocks as u32, 1], stream, arguments)
        }
    };
    // SAFETY: the status blocks are pinned for as long as the scratch is mapped.
    unsafe {
        split_launch::launch(rank.device, stream, pauses as u32, std::iter::once(doorbell), launch_part)
    }
}
