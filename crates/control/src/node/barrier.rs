//! The barrier among the ranks of one host in a call across hosts, and the headers that they trade at the call's first.
//!
//! A rank counts its arrivals in a word of its own, which orders all that it wrote before. Headers have two halves: a rank that writes
//! one again has passed a barrier that its peers came to after they had read it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytemuck::{Pod, Zeroable};
use tutti_base::Result;
use tutti_base::error::CallName;
use tutti_base::os::futex;
use tutti_base::wait::{Backoff, LONGEST_SLEEP};
use tutti_plan::MAX_RANKS;

use super::NodeGroup;
use super::status::Padded;

/// What a rank tells the others of its host about a call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct CallHeader {
    pub signature: [u64; 2],
    pub root: u64,
    /// Its registration key, and the addresses of its input and its output, less that key's bases.
    pub key: u64,
    pub buffers: [u64; 2],
    /// In an uneven call, the longest shard that it has for another rank of the host.
    pub longest: u64,
}

const HEADER_WORDS: usize = size_of::<CallHeader>() / size_of::<u64>();

/// What one rank writes.
#[repr(C, align(128))]
struct Arrival {
    count: AtomicU64,
    headers: [[AtomicU64; HEADER_WORDS]; 2],
    /// For each rank, the bytes that this one sends it and expects from it.
    lengths: [[[AtomicU64; 2]; MAX_RANKS]; 2],
}

/// One rank's part in it. Calls on the host and calls on GPUs each have their own.
pub struct NodeBarrier {
    node_group: Arc<NodeGroup>,
    me: usize,
    /// Its offset in the node group's memory.
    start: usize,
    count: u64,
    /// The half of the latest headers.
    half: usize,
}

impl NodeBarrier {
    pub(super) fn bytes(ranks: usize) -> usize {
        size_of::<Padded<AtomicU32>>() + ranks * size_of::<Arrival>()
    }

    /// There is none unless the node group was made for calls across hosts.
    pub fn new(node_group: Arc<NodeGroup>, me: usize, on_gpu: bool) -> Option<Self> {
        let layout = node_group.layout;
        let start = layout.barriers_at + usize::from(on_gpu) * Self::bytes(node_group.size());
        (!layout.inter_node_scratch().is_empty()).then_some(Self { node_group, me, start, count: 0, half: 0 })
    }

    /// A word that is 1 while some rank may sleep, and each rank's arrival.
    fn memory(&self) -> (&AtomicU32, &[Arrival]) {
        let start = self.node_group.control.at(self.start).cast::<Padded<AtomicU32>>();
        // SAFETY: the layout has room for these there, and they are all atomics.
        unsafe { (&(*start).0, std::slice::from_raw_parts(start.add(1).cast(), self.node_group.size())) }
    }

    /// Sets what peers can read of this rank after the next [`Self::pass`], until the one after the next header.
    pub fn post(&mut self, header: CallHeader, lengths: impl IntoIterator<Item = [u64; 2]>) {
        self.half ^= 1;
        let own = &self.memory().1[self.me];
        let words = own.headers[self.half].iter().zip(bytemuck::cast::<_, [u64; HEADER_WORDS]>(header));
        let lengths = own.lengths[self.half].iter().flatten().zip(lengths.into_iter().flatten());
        words.chain(lengths).for_each(|(word, value)| word.store(value, Relaxed));
    }

    pub fn header(&self, rank: usize) -> CallHeader {
        bytemuck::cast(self.memory().1[rank].headers[self.half].each_ref().map(|word| word.load(Relaxed)))
    }

    /// The bytes that a rank sends this one, and expects from it.
    pub fn lengths(&self, rank: usize) -> [u64; 2] {
        self.memory().1[rank].lengths[self.half][self.me].each_ref().map(|word| word.load(Relaxed))
    }

    /// Waits for all ranks, and fails if one has gone. Before each sleep, `keep` is told who is missing.
    pub fn pass(&mut self, name: CallName, mut keep: impl FnMut(&[usize]) -> Result<()>) -> Result<()> {
        self.count += 1;
        let ((has_sleeper, arrivals), control) = (self.memory(), &self.node_group.control);
        // Either this rank sees the sleeper's word, or the sleeper's last look sees this count.
        arrivals[self.me].count.store(self.count, SeqCst);
        if has_sleeper.load(SeqCst) == 1 {
            has_sleeper.store(0, SeqCst);
            futex::wake(has_sleeper);
        }
        let missing = || (0..arrivals.len()).filter(|rank| arrivals[*rank].count.load(SeqCst) < self.count);
        let have_come = || missing().next().is_none();
        let spins = if self.node_group.member_list.is_crowded() { 0 } else { 32 };
        if have_come() || Backoff::default().poll(spins, have_come, || false) {
            return Ok(());
        }
        loop {
            // A rank arrives before it goes, so its count is read second.
            control.look_for_deaths();
            let gone = Vec::from_iter(missing().filter(|rank| control.is_gone(*rank)));
            has_sleeper.store(1, SeqCst);
            let missing = Vec::from_iter(missing());
            if missing.is_empty() {
                return Ok(());
            }
            if let Some(rank) = missing.iter().find(|rank| gone.contains(rank)) {
                return Err(control.fail_in(control.explain_absence(*rank, name), name));
            }
            keep(&missing)?;
            futex::sleep_for(has_sleeper, 1, LONGEST_SLEEP);
        }
    }
}
