//! A collective across hosts: the ranks of each host compare their calls, and then run its schedule.

mod steps;

use std::collections::VecDeque;
use std::sync::Arc;

use tutti_base::error::CallName;
use tutti_base::op::{DevicePtr, HostPtr};
use tutti_base::op::{Direction, Lent, MemoryOps, PerDirection, Ptr, RegistrationKey};
use tutti_base::{Error, Result};
use tutti_control::cluster::{Awaited, Net, Purpose, WaitState};
use tutti_control::node::{CallHeader, NodeBarrier, NodeGroup, overflow, unequal_ends};
use tutti_plan::hosts::{Arguments, ChunkSizes, InterNodeSchedule, RoundCache};
use tutti_plan::{Call, Collective, Protocol, Span};

use crate::connection::FrameHeader;
use crate::connections::Connections;
use steps::Expected;

/// Each rank's shard of the input, and of the output.
type Shards<'a> = PerDirection<&'a [Span]>;

/// The shards of a call in which only the two ranks of a pair know their lengths.
#[derive(Clone, Copy)]
struct Pairs<'a> {
    call: &'a Call,
    me: usize,
    shards: Shards<'a>,
}

impl Pairs<'_> {
    /// The bytes that this rank sends a peer, and expects from it.
    fn lengths(&self, peer: usize) -> [u64; 2] {
        [Direction::Send, Direction::Receive].map(|direction| {
            let (from, to) = direction.sender_first(self.me, peer);
            if from != to && self.call.transfers_between(from, to) {
                self.shards[direction][peer].len
            } else {
                0
            }
        })
    }
}

/// A call under way.
struct Operation<'a, P> {
    request: &'a Lent<P>,
    name: CallName,
    /// What all its frames have in common.
    header: FrameHeader,
}

/// One rank's state for collectives.
pub struct Collectives<P> {
    net: Arc<Net>,
    memory: Arc<dyn MemoryOps<P>>,
    chunk_sizes: ChunkSizes,
    rounds: RoundCache,
    barrier: NodeBarrier,
    connections: Connections,
    /// For each rank.
    expected: Vec<VecDeque<Expected>>,
    /// The ranks that the step has frames to or from.
    peers: Vec<usize>,
    has_made_a_call: bool,
}

impl Collectives<HostPtr> {
    pub fn on_host(
        net: Arc<Net>,
        node_group: Arc<NodeGroup>,
        memory: Arc<dyn MemoryOps<HostPtr>>,
    ) -> Result<Self> {
        Self::new(net.clone(), node_group, memory, Connections::new(net, Purpose::Collectives, None))
    }
}

impl Collectives<DevicePtr> {
    pub fn on_device(
        net: Arc<Net>,
        node_group: Arc<NodeGroup>,
        memory: Arc<dyn MemoryOps<DevicePtr>>,
    ) -> Result<Self> {
        Self::new(
            net.clone(),
            node_group,
            memory.clone(),
            Connections::new(net, Purpose::GpuCollectives, Some(memory)),
        )
    }
}

impl<P: Ptr> Collectives<P> {
    fn new(
        net: Arc<Net>,
        node_group: Arc<NodeGroup>,
        memory: Arc<dyn MemoryOps<P>>,
        connections: Connections,
    ) -> Result<Self> {
        let on_gpu = connections.device.is_some();
        let barrier =
            node_group.control.local_rank(net.me).and_then(|me| NodeBarrier::new(node_group, me, on_gpu));
        Ok(Self {
            chunk_sizes: net.settings.chunk_sizes(on_gpu),
            barrier: barrier
                .ok_or_else(|| Error::usage("this node group was not made for calls across hosts"))?,
            expected: (0..net.size()).map(|_| VecDeque::new()).collect(),
            net,
            memory,
            connections,
            rounds: RoundCache::default(),
            peers: Vec::new(),
            has_made_a_call: false,
        })
    }

    pub fn close(&mut self) {
        self.connections.close();
        self.peers.drain(..).for_each(|peer| self.expected[peer].clear());
    }

    /// Makes a call, or a further part of it, and returns how its data passed within this host. `key` is that of its windows, if it
    /// has any. An error has failed the communicator.
    pub fn run(&mut self, request: &Lent<P>, number: u64, key: RegistrationKey) -> Result<Protocol> {
        let signature = request.call.signature(number).0;
        let root = request.call.root as u64;
        let operation = Operation {
            request,
            name: CallName { on_gpu: self.connections.device.is_some(), number },
            header: FrameHeader { signature, root, len: 0, total: 0, note: 0 },
        };
        self.net.begin_call(operation.name, (signature, root));
        let protocol = self.make(&operation, key).inspect_err(|_| {
            // Peers must hear why before they find their connections closed.
            self.net.spread_failure();
            self.close();
        })?;
        if !std::mem::replace(&mut self.has_made_a_call, true) {
            self.net.confirm_members();
        }
        Ok(protocol)
    }

    fn make(&mut self, operation: &Operation<'_, P>, key: RegistrationKey) -> Result<Protocol> {
        let (net, request) = (self.net.clone(), operation.request);
        let (call, no_key) = (request.call, RegistrationKey::default());
        let planned = PerDirection::new(|direction| request.start(direction));
        // SAFETY: the request has lent these buffers, and the shards lie within them.
        unsafe {
            if call.collective == Collective::ReduceScatterV {
                let start = |rank: usize| rank.checked_sub(1).map_or(0, |before| request.ends()[before]);
                let shard = |rank| Span { start: start(rank), len: request.ends()[rank] - start(rank) };
                let shards = PerDirection {
                    send: &Vec::from_iter((0..net.size()).map(shard))[..],
                    receive: &vec![shard(net.me); net.size()],
                };
                return self.run_part(operation, &call, planned, no_key, Some(shards));
            }
            let Some(all_to_all) = request.all_to_all() else {
                return self.run_part(operation, &call, planned, key, None);
            };
            if all_to_all.shards.is_none() {
                self.run_part(operation, &call, planned, no_key, None)?;
            }
            let spans = |direction| {
                let list = self.memory.counts(request, direction)?;
                let too_many =
                    |rows| net.fail_in(overflow(net.me, direction, rows, operation.name), operation.name);
                all_to_all.spans(&request.call, &list, direction).map_err(too_many)
            };
            let (sent, received) = (spans(Direction::Send)?, spans(Direction::Receive)?);
            let shards = PerDirection { send: &sent[..], receive: &received[..] };
            let buffers = PerDirection::new(|direction| P::new(all_to_all.buffers[direction].start));
            let collective = match call.collective {
                Collective::AllToAllCounted => Collective::AllToAllV,
                Collective::AllGatherV => {
                    self.compare_lengths(operation, shards).map(|()| Collective::AllGatherV)?
                }
                collective => collective,
            };
            self.run_part(operation, &Call { collective, ..call }, buffers, no_key, Some(shards))?;
            if collective.has_root() {
                // Only a receiver compares lengths, so a sender must hear from it afterwards.
                self.run_part(operation, &Call::untyped(Collective::Barrier, 0), buffers, no_key, None)?;
            }
            Ok(Protocol::Staged)
        }
    }

    /// Runs one schedule, with the barriers that it needs.
    ///
    /// # Safety
    /// The `buffers` must be lent for the sizes of `call` or of its `shards`, until the operation ends or the connections are closed.
    unsafe fn run_part(
        &mut self,
        operation: &Operation<'_, P>,
        call: &Call,
        buffers: PerDirection<P>,
        key: RegistrationKey,
        shards: Option<Shards<'_>>,
    ) -> Result<Protocol> {
        use Collective::{AllToAllV, GatherV, ScatterV};
        let net = self.net.clone();
        let pairs = shards.filter(|_| matches!(call.collective, AllToAllV | GatherV | ScatterV));
        let pairs = pairs.map(|shards| Pairs { call, me: net.me, shards });
        let headers = self.compare_within_host(operation, buffers, key, pairs)?;
        let arguments = Arguments {
            shards: shards.map(|shards| [shards.send, shards.receive]),
            longest_local: headers.iter().map(|header| header.longest).max().unwrap_or(0),
            are_exposed: key.id != 0 && headers.iter().all(|header| header.key == key.id),
        };
        let mut schedule = InterNodeSchedule::new(&net.topology, call, net.me, arguments, &self.chunk_sizes)
            .cached(&mut self.rounds);
        let in_windows = |CallHeader { buffers: [input, output], .. }: &CallHeader| PerDirection {
            send: P::new(key.input_base) + *input as usize,
            receive: P::new(key.output_base) + *output as usize,
        };
        let is_direct = schedule.is_direct();
        let buffers =
            Vec::from_iter(headers.iter().map(|header| if is_direct { in_windows(header) } else { buffers }));
        // SAFETY: a schedule stays within its call's buffers, as the simulator shows. Equal keys mean that this rank has its peers'
        // buffers mapped, and that they made the same call on them.
        unsafe {
            if schedule.needs_signature_barrier() {
                let mut signature_barrier =
                    InterNodeSchedule::signature_barrier(&net.topology, net.me).cached(&mut self.rounds);
                self.run_schedule(operation, &mut signature_barrier, &buffers, None)?;
            }
            self.run_schedule(operation, &mut schedule, &buffers, pairs)?;
        }
        if !is_direct {
            return Ok(Protocol::Staged);
        }
        // A peer that has given up may have changed its buffers while this rank was reading them.
        self.pass_barrier(operation)
            .and_then(|()| net.control().check_call(operation.name))
            .map(|()| Protocol::Direct)
    }

    /// Waits until all ranks of this host have finished their work so far.
    fn pass_barrier(&mut self, operation: &Operation<'_, P>) -> Result<()> {
        let (net, mut wait_state) = (&self.net, None);
        let residents = net.topology.beside(net.me);
        if residents.len() == 1 {
            return self.memory.order();
        }
        self.memory.wait()?;
        self.barrier.pass(operation.name, |missing| {
            let awaited = Vec::from_iter(missing.iter().map(|rank| Awaited::on_this_host(residents[*rank])));
            wait_state
                .get_or_insert_with(|| WaitState::new(net, operation.name, Some(operation.request.call)))
                .keep(&awaited)
        })
    }

    /// Returns the header of each rank of this host, once they are known to agree.
    fn compare_within_host(
        &mut self,
        operation: &Operation<'_, P>,
        buffers: PerDirection<P>,
        key: RegistrationKey,
        pairs: Option<Pairs<'_>>,
    ) -> Result<Vec<CallHeader>> {
        let net = self.net.clone();
        let residents = net.topology.beside(net.me);
        let lengths =
            Vec::from_iter(pairs.iter().flat_map(|pairs| residents.iter().map(|peer| pairs.lengths(*peer))));
        let within =
            |direction, base| (buffers[direction] + key.shifts[direction]).addr().wrapping_sub(base) as u64;
        let own = CallHeader {
            signature: operation.header.signature,
            root: operation.header.root,
            key: key.id,
            buffers: [within(Direction::Send, key.input_base), within(Direction::Receive, key.output_base)],
            longest: lengths.iter().map(|[sends, _]| *sends).max().unwrap_or(0),
        };
        self.barrier.post(own, lengths.iter().copied());
        self.pass_barrier(operation)?;
        let headers = Vec::from_iter((0..residents.len()).map(|rank| self.barrier.header(rank)));
        let words = |header: &CallHeader| (header.signature, header.root);
        if let Some((peer, theirs)) =
            residents.iter().zip(&headers).find(|(_, theirs)| words(theirs) != words(&own))
        {
            return Err(net.report_mismatch(operation.name, *peer, words(theirs)));
        }
        for (rank, &[sends, expects]) in lengths.iter().enumerate() {
            if self.barrier.lengths(rank) != [expects, sends] {
                return Err(self.unequal_pair(
                    operation,
                    residents[rank],
                    [sends, expects],
                    self.barrier.lengths(rank),
                ));
            }
        }
        Ok(headers)
    }

    /// Fails unless this rank expects what each peer has for it, which ranks between them will carry.
    fn compare_lengths(&mut self, operation: &Operation<'_, P>, shards: Shards<'_>) -> Result<()> {
        let ranks = self.net.size();
        let mut lengths = Vec::from_iter(shards.send.iter().map(|span| span.len).chain(vec![0; ranks]));
        let start = self.memory.lend(&mut lengths)?;
        let (call, buffers) = (
            Call::untyped(Collective::AllToAll, 8),
            PerDirection { send: start, receive: start + 8 * ranks },
        );
        // SAFETY: each half has a length for every rank, and after an error the connections are closed before it is freed.
        unsafe { self.run_part(operation, &call, buffers, RegistrationKey::default(), None) }
            .inspect_err(|_| self.close())?;
        self.memory.take_back(&mut lengths)?;
        let told = &lengths[ranks..];
        match (0..ranks).find(|peer| told[*peer] != shards.receive[*peer].len) {
            Some(peer) => {
                Err(self.unequal_pair(operation, peer, [0, shards.receive[peer].len], [told[peer], 0]))
            }
            None => Ok(()),
        }
    }

    /// Takes the bytes that this rank sends a peer and expects from it, and the same of that peer. If both ways are wrong, both ranks
    /// name the same.
    #[cold]
    fn unequal_pair(
        &self,
        operation: &Operation<'_, P>,
        peer: usize,
        own: [u64; 2],
        theirs: [u64; 2],
    ) -> Error {
        let me = self.net.me;
        let end = |rank, bytes| (rank, operation.request.call.transfer_signature(bytes));
        let (sender, receiver) = match own[0] == theirs[1] || theirs[0] != own[1] && peer < me {
            true => (end(peer, theirs[0]), end(me, own[1])),
            false => (end(me, own[0]), end(peer, theirs[1])),
        };
        self.net.fail_in(unequal_ends(sender, receiver, operation.name), operation.name)
    }
}
