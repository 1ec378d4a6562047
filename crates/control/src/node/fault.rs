//! The errors of calls whose ranks disagree, and the reports in which kernels tell of those and others.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use bytemuck::Contiguous;
use tutti_base::error::{CallName, Numbered, encoded};
use tutti_base::op::{Direction, Overflow};
use tutti_base::{Error, ErrorKind};
use tutti_plan::mirrored;
use tutti_plan::{MAX_RANKS, Signature, describe_mismatch, describe_unequal_ends, name_ranks};

use super::Control;

/// Why a kernel gave up.
#[derive(Clone, Copy, PartialEq, Eq, Contiguous)]
#[repr(u32)]
pub enum FaultKind {
    None,
    Mismatch,
    Gone,
    Overlap,
    Closed,
    UnequalSend,
    UnequalReceive,
    InputOverflow,
    OutputOverflow,
    /// A kernel of a user's has two numbers, and then a text.
    Message,
    // Those of a heap.
    OutsideHeap,
    Misaligned,
    BadPe,
    BadTeam,
    BadRoot,
    BadOperator,
    BuffersOverlap,
    TeamIsBusy,
    TeamMismatch,
    UnlikeRoutes,
    UnevenTeam,
    NoAtomics,
}

mirrored!(
    enum FaultKind {
        None,
        Mismatch,
        Gone,
        Overlap,
        Closed,
        UnequalSend,
        UnequalReceive,
        InputOverflow,
        OutputOverflow,
        Message,
        OutsideHeap,
        Misaligned,
        BadPe,
        BadTeam,
        BadRoot,
        BadOperator,
        BuffersOverlap,
        TeamIsBusy,
        TeamMismatch,
        UnlikeRoutes,
        UnevenTeam,
        NoAtomics,
    }
);

/// A kernel's report. What its `signatures` hold depends on the kind.
#[repr(C)]
pub struct Fault {
    kind: AtomicU32,
    peer: AtomicU32,
    call: AtomicU64,
    signatures: [[AtomicU64; 2]; MAX_RANKS],
}

mirrored!(struct Fault { kind, peer, call, signatures });

impl Control {
    /// Fails the communicator because its ranks made different calls.
    pub fn fail_mismatch(
        &self,
        signatures: impl IntoIterator<Item = (usize, Signature)>,
        call: CallName,
    ) -> Error {
        self.fail_in(
            mismatch(signatures.into_iter().map(|(rank, signature)| (self.name(rank), signature)), call),
            call,
        )
    }

    /// Reads a kernel's report.
    pub(super) fn explain_fault(&self, local_rank: usize) -> Error {
        let fault = &self.statuses()[local_rank].gpu.fault;
        let rank = self.name(local_rank);
        let call = CallName { on_gpu: true, number: fault.call.load(Relaxed) };
        let name = self.call_name(call);
        let peer = fault.peer.load(Relaxed) as usize;
        let read =
            |index: usize| Signature(fault.signatures[index].each_ref().map(|word| word.load(Relaxed)));
        let Signature([first, second]) = read(0);
        let misuse = |what: &str| Error::usage(format!("rank {rank} {what}")).blaming([rank]).in_call(name);
        let own = |error: Error| error.on_rank(rank).in_call(call);
        let refusal = |why: &str| own(Error::argument(why));
        let members = || (0..MAX_RANKS).map(|pe| (pe, read(pe))).filter(|(_, signature)| signature.0[1] != 0);
        match FaultKind::from_integer(fault.kind.load(Relaxed)).unwrap_or(FaultKind::None) {
            FaultKind::None => encoded::damaged(),
            FaultKind::Mismatch => mismatch((0..self.member_list.size()).map(read).enumerate(), call),
            FaultKind::Gone => self.explain_absence(peer, call),
            FaultKind::Overlap => misuse(
                "ran two calls of one communicator at once; leave TUTTI_GRAPH_ORDER on, or order a graph's replay after the \
                 communicator's other calls, with one stream or with events",
            ),
            FaultKind::Closed => misuse("replayed a graph after dropping or suspending its communicator"),
            FaultKind::UnequalSend => unequal_ends((rank, read(0)), (self.name(peer), read(1)), name),
            FaultKind::UnequalReceive => unequal_ends((self.name(peer), read(1)), (rank, read(0)), name),
            FaultKind::InputOverflow => {
                overflow(rank, Direction::Send, Overflow { rows: first, room: second }, call)
            }
            FaultKind::OutputOverflow => {
                overflow(rank, Direction::Receive, Overflow { rows: first, room: second }, call)
            }
            FaultKind::Message => {
                let letters = (1..MAX_RANKS).flat_map(|index| read(index).0).flat_map(u64::to_le_bytes);
                let text = String::from_iter(letters.take_while(|letter| *letter != 0).map(char::from));
                let fill = |text: String, number: u64| text.replacen("{}", &(number as i64).to_string(), 1);
                mistake(rank, [first, second].into_iter().fold(text, fill))
            }
            FaultKind::OutsideHeap => own(outside_heap(first as usize, second as usize)),
            FaultKind::Misaligned => own(misaligned(first as usize, second as usize)),
            FaultKind::BadPe => own(no_such_pe(first as i64, second as usize)),
            FaultKind::BadTeam => refusal("the team does not exist, or this PE is not in it"),
            FaultKind::BadRoot => {
                refusal(&format!("the root {} is not one of the team's {second} ranks", first as i64))
            }
            FaultKind::BadOperator => {
                refusal(&format!("{} is not an operator or a comparison that this call takes", first as i64))
            }
            FaultKind::BuffersOverlap => {
                refusal("the source and the destination overlap, and the call is not in place")
            }
            FaultKind::TeamIsBusy => own(Error::usage(
                "two collectives of one team ran at once; give each block that calls a team of its own",
            )),
            FaultKind::TeamMismatch => {
                let (ranks, message) = describe_mismatch(members(), 1);
                own(Error::new(ErrorKind::Mismatch, message).blaming(ranks))
            }
            FaultKind::UnlikeRoutes => {
                let odd = describe_mismatch(members(), 1).0;
                let what = "used another scope, algorithm or offset of the source than the rest of the team";
                own(Error::new(ErrorKind::Mismatch, format!("{} {what}", name_ranks(&odd))).blaming(odd))
            }
            FaultKind::UnevenTeam => {
                refusal("kernels can call only on teams that are evenly spaced; make the call on a stream")
            }
            FaultKind::NoAtomics => own(Error::unavailable(
                "the link between these GPUs has no atomics, as PCIe has none; on another PE's memory, only set a signal, and fetch",
            )),
        }
    }
}

fn mismatch(signatures: impl IntoIterator<Item = (usize, Signature)>, call: CallName) -> Error {
    let (ranks, message) = describe_mismatch(signatures, call.number);
    Error::new(ErrorKind::Mismatch, message).blaming(ranks).in_call(call)
}

/// The error of a sender and a receiver that disagree, given their ranks and signatures.
pub fn unequal_ends(sender: (usize, Signature), receiver: (usize, Signature), call: impl Numbered) -> Error {
    let mut ranks = vec![sender.0.min(receiver.0), sender.0.max(receiver.0)];
    ranks.dedup();
    Error::new(ErrorKind::Mismatch, describe_unequal_ends(sender, receiver)).blaming(ranks).in_call(call)
}

/// The error of counts that add up to more rows than a buffer has room for.
pub fn overflow(
    rank: usize,
    direction: Direction,
    Overflow { rows, room }: Overflow,
    call: CallName,
) -> Error {
    let (verb, buffer) = if direction.is_send() { ("send", "input") } else { ("receive", "output") };
    let message = format!("rank {rank} is to {verb} {rows} rows, but its {buffer} has room for {room}");
    Error::argument(message).blaming([rank]).in_call(call)
}

/// The error of something wrong that a rank has found in its own data. `what` follows its name.
pub fn mistake(rank: usize, what: impl std::fmt::Display) -> Error {
    Error::argument(format!("rank {rank} {what}")).blaming([rank])
}

pub fn outside_heap(address: usize, bytes: usize) -> Error {
    Error::argument(format!("{bytes} bytes at {address:#x} are not within this PE's symmetric heap"))
}

pub fn misaligned(address: usize, bytes: usize) -> Error {
    Error::argument(format!("{address:#x} is not aligned to the {bytes} bytes of an element"))
}

pub fn no_such_pe(pe: i64, pes: usize) -> Error {
    Error::argument(format!("PE {pe} is not one of the {pes} PEs; they count from 0"))
}
