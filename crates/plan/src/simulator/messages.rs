//! Runs endpoints over a wire that is narrow and slow at random, and compares what they do with a serial model of matching.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use crate::p2p::{Direction, Endpoint, Envelope, Frame, Selector, Stage, TransferId, Wire};
use crate::{EagerRings, Signature};

/// The eager limit of the simulated endpoints.
pub const SIMULATED_LIMIT: u64 = 64;
/// The frames that a wire holds for one peer.
const CAPACITY: usize = 2;
const POISON: u8 = 0xff;

/// One step of a program.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Action {
    Send {
        rank: usize,
        to: usize,
        tag: u32,
        bytes: u64,
        synchronous: bool,
    },
    /// It has room for any message.
    Receive {
        rank: usize,
        selector: Selector,
    },
    /// Cancels the latest receive of a rank, if it can.
    Cancel {
        rank: usize,
    },
    Progress {
        rank: usize,
        reads_all: bool,
    },
}

type Buffer = Rc<RefCell<Vec<u8>>>;

/// All that goes from one rank to another.
#[derive(Default)]
struct Path {
    frames: VecDeque<(Frame, Vec<u8>)>,
    /// That of the frame which was read last.
    body: Vec<u8>,
    is_used: bool,
    is_known: bool,
    bulk: [VecDeque<(u64, Buffer)>; 2],
    finished_bulk: u64,
}

struct Network {
    paths: Vec<Path>,
    ranks: usize,
    /// The rank whose wire this is at present.
    me: usize,
    /// Where it is not 0, every other call of the wire stalls, by its bits.
    luck: u64,
    flaw: Option<String>,
}

impl Network {
    fn path(&mut self, direction: Direction, peer: usize) -> &mut Path {
        let (from, to) = direction.sender_first(self.me, peer);
        &mut self.paths[from * self.ranks + to]
    }

    fn stalls(&mut self) -> bool {
        self.luck = self.luck.rotate_left(1);
        self.luck & 1 == 1
    }
}

impl Wire<Buffer> for Network {
    fn new_peer(&mut self) -> Option<usize> {
        (0..self.ranks).find(|peer| {
            let path = self.path(Direction::Receive, *peer);
            path.is_used && !std::mem::replace(&mut path.is_known, true)
        })
    }

    fn write(&mut self, peer: usize, frame: &Frame, body: Option<&Buffer>) -> bool {
        let has_room = !self.stalls() && self.path(Direction::Send, peer).frames.len() < CAPACITY;
        if has_room {
            let body = body.map_or(Vec::new(), |body| body.borrow()[..frame.body_bytes()].to_vec());
            let path = self.path(Direction::Send, peer);
            path.frames.push_back((*frame, body));
            path.is_used = true;
        }
        has_room
    }

    fn read(&mut self, peer: usize) -> Option<Frame> {
        let stalls = self.stalls();
        let path = self.path(Direction::Receive, peer);
        let frame;
        (frame, path.body) = if stalls { None } else { path.frames.pop_front() }?;
        Some(frame)
    }

    fn read_body(&mut self, peer: usize, bytes: usize, into: &Buffer) -> bool {
        self.keep_body(peer, bytes).map(|body| self.deliver(&body, into)).is_some()
    }

    fn keep_body(&mut self, peer: usize, bytes: usize) -> Option<Vec<u8>> {
        (!self.stalls()).then(|| self.path(Direction::Receive, peer).body[..bytes].to_vec())
    }

    fn deliver(&mut self, body: &[u8], into: &Buffer) {
        into.borrow_mut()[..body.len()].copy_from_slice(body);
    }

    fn start_bulk(&mut self, direction: Direction, peer: usize, envelope: &Envelope, buffer: &Buffer) {
        let path = self.path(direction, peer);
        path.bulk[usize::from(direction.is_send())].push_back((envelope.number, buffer.clone()));
        if path.bulk.iter().all(|ends| !ends.is_empty())
            && let [Some((expected, to)), Some((sent, from))] = path.bulk.each_mut().map(VecDeque::pop_front)
        {
            path.finished_bulk += 1;
            self.deliver(&from.borrow(), &to);
            self.flaw =
                self.flaw.take().or((sent != expected).then(|| format!("message {sent} meets {expected}")));
        }
    }

    fn finished_bulk(&self, direction: Direction, peer: usize) -> u64 {
        let (from, to) = direction.sender_first(self.me, peer);
        self.paths[from * self.ranks + to].finished_bulk
    }
}

/// An action that has posted a transfer, with its place in the program.
struct Posted {
    action: Action,
    index: usize,
    id: TransferId,
    is_cancelled: bool,
}

fn data(index: usize, bytes: u64) -> Vec<u8> {
    (0..bytes as usize).map(|at| ((index * 31 + at) % usize::from(POISON)) as u8).collect()
}

/// Runs a program until nothing moves, and returns the number of messages that arrived or the first flaw. The wire stalls by the bits of `luck`.
pub fn simulate_messages(ranks: usize, program: &[Action], luck: u64) -> Result<usize, String> {
    const ROOM: u64 = 4 * SIMULATED_LIMIT;
    let paths = (0..ranks * ranks).map(|_| Path::default()).collect();
    let mut network = Network { paths, ranks, me: 0, luck, flaw: None };
    let mut endpoints =
        Vec::from_iter((0..ranks).map(|rank| Endpoint::with_eager_limit(rank, ranks, SIMULATED_LIMIT)));
    let mut posted = Vec::<Posted>::new();
    let unequal = |unequal| format!("{unequal:?}");
    let buffer = |bytes| Rc::new(RefCell::new(bytes));
    for (index, &action) in program.iter().enumerate() {
        let (Action::Send { rank, .. }
        | Action::Receive { rank, .. }
        | Action::Cancel { rank }
        | Action::Progress { rank, .. }) = action;
        network.me = rank;
        let endpoint = &mut endpoints[rank];
        let id = match action {
            Action::Send { to, tag, bytes, synchronous, .. } => endpoint.send(
                &mut network,
                (to, tag),
                Signature([bytes, 0]),
                synchronous,
                buffer(data(index, bytes)),
            ),
            Action::Receive { selector, .. } => endpoint.receive(
                &mut network,
                selector,
                Signature([ROOM, 0]),
                1,
                buffer(vec![POISON; ROOM as usize]),
            ),
            Action::Cancel { .. } => {
                let is_own = |one: &&mut Posted| matches!(one.action, Action::Receive { rank: own, .. } if own == rank);
                posted
                    .iter_mut()
                    .rfind(is_own)
                    .into_iter()
                    .for_each(|one| one.is_cancelled |= endpoint.cancel(one.id));
                continue;
            }
            Action::Progress { reads_all, .. } => {
                endpoint.progress(&mut network, reads_all).map_err(unequal)?;
                continue;
            }
        };
        posted.push(Posted { action, index, id: id.map_err(unequal)?, is_cancelled: false });
    }
    network.luck = 0;
    let mut moved = true;
    while std::mem::take(&mut moved) {
        for (rank, endpoint) in endpoints.iter_mut().enumerate() {
            network.me = rank;
            moved |= endpoint.progress(&mut network, true).map_err(unequal)?;
        }
    }
    network.flaw.map_or(Ok(()), Err)?;
    (0..ranks).map(|rank| check_receiver(&endpoints, &posted, rank)).sum()
}

/// Only the rank that each receive has taken from is left to timing. Given that, it takes the oldest message that fits.
fn check_receiver(endpoints: &[Endpoint<Buffer>], posted: &[Posted], me: usize) -> Result<usize, String> {
    let send = |one: &Posted| match one.action {
        Action::Send { rank, to, tag, bytes, synchronous } if to == me => {
            Some((rank, tag, bytes, synchronous, one.index, endpoints[rank].get(one.id).0.stage))
        }
        _ => None,
    };
    let mut sends = Vec::from_iter(posted.iter().filter_map(send));
    let mut arrived = 0;
    for one in posted {
        let Action::Receive { rank, selector } = one.action else { continue };
        if rank != me {
            continue;
        }
        let (progress, buffer) = endpoints[me].get(one.id);
        let is_filled = progress.stage == Stage::Done && !one.is_cancelled;
        let fits = |&(from, tag, ..): &(usize, u32, _, _, _, _)| {
            [selector.source, progress.peer].iter().all(|source| source.is_none_or(|source| source == from))
                && selector.tag.is_none_or(|wanted| wanted == tag)
        };
        let mut expected = Vec::new();
        match sends.iter().position(fits).filter(|_| !one.is_cancelled).map(|at| sends.remove(at)) {
            Some((_, tag, bytes, _, index, Stage::Done))
                if is_filled && (progress.envelope.tag, progress.envelope.bytes()) == (tag, bytes) =>
            {
                expected = data(index, bytes);
                arrived += 1;
            }
            None if !is_filled => {}
            send => return Err(format!("receive {} is {progress:?}, and its message {send:?}", one.index)),
        }
        expected.resize(buffer.borrow().len(), POISON);
        if *buffer.borrow() != expected {
            return Err(format!("receive {} has the wrong data", one.index));
        }
    }
    for from in 0..endpoints.len() {
        let left = || sends.iter().filter(move |send| send.0 == from);
        let may_be_eager = |bytes: u64, synchronous: bool| bytes <= SIMULATED_LIMIT && !synchronous;
        let cost = |is_counted: &dyn Fn(bool, Stage) -> bool| -> u64 {
            left()
                .filter(|send| is_counted(may_be_eager(send.2, send.3), send.5))
                .map(|send| send.2.max(8))
                .sum()
        };
        if cost(&|is_small, stage| !is_small && stage == Stage::Done) > 0 {
            return Err(format!("a send of rank {from} that should wait for its receive is done"));
        }
        if cost(&|is_small, _| is_small) <= SIMULATED_LIMIT
            && cost(&|is_small, stage| is_small && stage != Stage::Done) > 0
        {
            return Err(format!("a small send of rank {from} waits for its receive"));
        }
        if cost(&|_, stage| stage == Stage::Done) > 2 * SIMULATED_LIMIT {
            return Err(format!("rank {me} keeps too much for rank {from}"));
        }
    }
    Ok(arrived)
}

/// Checks that a kernel's rings lie apart, and that they hold these eager messages at once if they claim to.
pub fn simulate_rings(rings: &EagerRings, sizes: &[u64]) -> Result<(), String> {
    for channel in 0..rings.channels.into() {
        let ring = rings.ring(channel);
        if !ring.len.is_power_of_two() || ring.start + ring.len != rings.ring(channel + 1).start {
            return Err(format!("ring {channel} is misplaced"));
        }
        let packets: u64 = sizes.iter().map(|bytes| rings.packets_for(*bytes, channel)).sum();
        if packets > ring.len && rings.holds_all(sizes.iter().copied()) {
            return Err(format!("ring {channel} cannot hold {packets} packets"));
        }
    }
    Ok(())
}
