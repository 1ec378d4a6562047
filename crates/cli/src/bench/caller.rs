//! One thread's ranks, and the calls that it makes for them.
//!
//! Ranks on one GPU have kernels that wait for each other, and allocating, freeing or loading can wait for
//! those kernels. So such steps come only after every thread has waited for its streams and met the others,
//! and calls resume only after another [`Caller::meet`].

use std::mem::ManuallyDrop;

use anyhow::{Context as _, Result};
use tutti::raw::Allocation;
use tutti::{Communicator, Heap, Operator};
use tutti_check::cuda::Graph;
use tutti_check::heap::HeapCall;
use tutti_check::memory::{Buffers, PAGE, Place, Span, allocate_symmetric};
use tutti_check::{Arguments, Case, Kind, Part, Team, Variant, custom_sum, submit};

use super::nccl::{Member, Nccl};
use super::settings::Settings;
use crate::placing::Layout;

/// What a timed call does.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Tutti,
    Nccl,
    Copy,
    EmptyKernel,
}

/// Calls that are timed together.
pub(super) struct Batch {
    work: Work,
    pub(super) case: Case,
    pub(super) calls: u32,
    /// Each rank's.
    arguments: Vec<Arguments>,
    busy: bool,
    /// One for each rank, or none if the calls are made anew each time.
    graphs: Vec<Graph>,
}

pub(super) struct Rank<'a> {
    pub(super) comm: &'a Communicator,
    pub(super) place: Place,
    buffers: Buffers,
    operator: Option<Operator<f32>>,
}

pub(super) struct Caller<'a> {
    pub(super) settings: &'a Settings<'a>,
    pub(super) team: Team<'a>,
    pub(super) ranks: Vec<Rank<'a>>,
    pub(super) nccl: Option<(&'a Nccl, Vec<Member>)>,
    /// That of this thread's one rank, if the buffers are in it.
    heap: Option<&'a Heap<'a>>,
    heap_call: Option<HeapCall<'a>>,
    /// Freed by `finish` only: after a failure, kernels may still be running.
    allocations: ManuallyDrop<Vec<Allocation>>,
}

impl<'a> Caller<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        comms: &'a [Communicator],
        team: Team<'a>,
        nccl: Option<&'a Nccl>,
        heap: Option<&'a Heap<'a>>,
    ) -> Result<Self> {
        let places = comms.iter().map(|comm| Place::new(settings.device_of(comm.rank())));
        let places = places.collect::<Result<Vec<_>>>()?;
        team.barrier()?;

        let in_place = settings.flags.in_place;
        let kind = settings.buffers();
        let len = settings.largest_room().next_multiple_of(PAGE);
        let mut allocations = ManuallyDrop::new(Vec::new());
        let buffers = Buffers::pairs(in_place, || match kind {
            Kind::Symmetric | Kind::Heap => {
                let made = match heap {
                    Some(heap) => vec![heap.allocate(len, PAGE)?],
                    None => allocate_symmetric(comms, len, settings.on_gpu())?,
                };
                // SAFETY: the allocations are kept until `finish` consumes the ranks.
                let spans = made.iter().map(|made| unsafe { Span::new(made.as_ptr(), len) }).collect();
                allocations.extend(made);
                Ok(spans)
            }
            _ => places.iter().map(|place| place.allocate_as(kind, len)).collect(),
        })?;
        let ranks = comms.iter().zip(places).zip(buffers);
        let operator =
            |comm| (settings.flags.variant == Variant::Custom).then(|| custom_sum(comm)).transpose();
        let ranks = ranks
            .map(|((comm, place), buffers)| Ok(Rank { comm, place, buffers, operator: operator(comm)? }));
        let ranks = ranks.collect::<Result<_>>()?;

        let mut caller = Self { settings, team, ranks, nccl: None, heap, heap_call: None, allocations };
        caller.nccl = nccl.map(|nccl| caller.join(nccl, len).map(|members| (nccl, members))).transpose()?;
        caller.meet()?;
        Ok(caller)
    }

    /// NCCL shares plain buffers with Tutti, and gets windows of its own in place of symmetric ones.
    fn join(&self, nccl: &Nccl, len: usize) -> Result<Vec<Member>> {
        let mine =
            self.ranks.iter().map(|rank| Ok((rank.comm.rank(), rank.place.stream()?.context, rank.buffers)));
        let mut members = nccl.join(self.team, self.settings.ranks, &mine.collect::<Result<Vec<_>>>()?)?;
        if matches!(self.settings.buffers(), Kind::Symmetric | Kind::Heap) {
            let windows =
                Buffers::pairs(self.settings.flags.in_place, || nccl.allocate_windows(&members, len))?;
            members.iter_mut().zip(windows).for_each(|(member, windows)| member.buffers = windows);
        }
        Ok(members)
    }

    /// Loads the kernel that makes a case's calls, if one does.
    pub(super) fn prepare_for(&mut self, case: &Case) -> Result<()> {
        self.meet()?;
        self.heap_call = self.heap.map(|heap| HeapCall::new(heap, heap.world(), case)).transpose()?;
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.meet()?;
        drop(ManuallyDrop::into_inner(self.allocations));
        self.team.barrier()
    }

    /// Waits for this thread's calls.
    pub(super) fn wait(&self) -> Result<()> {
        self.ranks.iter().try_for_each(|rank| {
            rank.place.wait()?;
            Ok(rank.comm.check()?)
        })
    }

    /// Waits until no rank has a call in flight.
    pub(super) fn meet(&self) -> Result<()> {
        self.wait()?;
        self.team.barrier()?;
        if self.settings.on_gpu() { self.team.sharp_barrier() } else { Ok(()) }
    }

    /// The room for the buffers of this thread's rank number `index`.
    fn room(&self, work: Work, index: usize) -> Buffers {
        match &self.nccl {
            Some((_, members)) if work == Work::Nccl => members[index].buffers,
            _ => self.ranks[index].buffers,
        }
    }

    /// Fills the buffers, so that each shard of each input repeats `tile(rank, shard)`.
    pub(super) fn load(
        &self,
        work: Work,
        case: &Case,
        tile: impl Fn(usize, usize) -> Vec<u8>,
    ) -> Result<Vec<Part>> {
        let load = |(index, rank): (usize, &Rank)| {
            let part = Part::new(case, rank.comm.rank(), self.settings.ranks, self.room(work, index), &tile);
            part.write(&rank.place).map(|()| part)
        };
        self.ranks.iter().enumerate().map(load).collect()
    }

    /// Counts over all ranks of the job.
    pub(super) fn count_wrong(&mut self, parts: &[Part]) -> Result<u64> {
        let wrong =
            parts.iter().zip(&mut self.ranks).map(|(part, rank)| part.count_wrong(&mut rank.place, true));
        self.team.sum(wrong.sum::<Result<_>>()?)
    }

    pub(super) fn batch(&self, work: Work, case: &Case, calls: u32, busy: bool) -> Batch {
        let arguments = |(index, rank): (usize, &Rank)| {
            let mut arguments =
                Arguments::new(case, rank.comm.rank(), self.settings.ranks, self.room(work, index));
            arguments.operator.clone_from(&rank.operator);
            arguments
        };
        let arguments = self.ranks.iter().enumerate().map(arguments).collect();
        Batch { work, case: *case, calls, arguments, busy, graphs: Vec::new() }
    }

    /// Turns the batch into a graph for each rank, each stream being its own capture.
    pub(super) fn capture(&self, batch: &mut Batch) -> Result<()> {
        self.meet()?;
        self.ranks.iter().try_for_each(|rank| rank.place.stream()?.begin_capture())?;
        self.enqueue(batch)?;
        batch.graphs =
            self.ranks.iter().map(|rank| rank.place.stream()?.end_capture()).collect::<Result<_>>()?;
        self.meet()
    }

    pub(super) fn discard(&self, batch: Batch) -> Result<()> {
        // NCCL frees a destroyed graph's memory during some later call, when its peers' kernels may be waiting.
        if batch.work == Work::Nccl {
            return Ok(());
        }
        self.ranks.iter().zip(batch.graphs).try_for_each(|(rank, graph)| rank.place.stream()?.destroy(graph))
    }

    /// Makes the batch's calls. On a GPU they are still running when this returns.
    pub(super) fn enqueue(&self, batch: &Batch) -> Result<()> {
        let (ranks, case) = (self.ranks.as_slice(), &batch.case);
        if !batch.graphs.is_empty() {
            return ranks
                .iter()
                .zip(&batch.graphs)
                .try_for_each(|(rank, graph)| rank.place.stream()?.replay(graph));
        }
        let calls = || ranks.iter().zip(&batch.arguments).map(|(rank, arguments)| (rank, arguments.buffers));
        // The timed loop.
        let repeat = |call: &mut dyn FnMut() -> Result<()>| {
            for _ in 0..batch.calls {
                if batch.busy {
                    calls().try_for_each(|(rank, buffers)| rank.place.own_work(buffers.input))?;
                }
                call()?;
            }
            Ok(())
        };
        if let (Work::Tutti, Some(call)) = (batch.work, &self.heap_call) {
            // SAFETY: the buffers hold the largest case, and are left alone until the calls are done.
            let make = |calls| unsafe { call.make(&batch.arguments[0], ranks[0].place.queue(), calls) };
            return if batch.busy { repeat(&mut || make(1)) } else { make(batch.calls) };
        }
        match batch.work {
            Work::Tutti => {
                let mut all = Vec::new();
                for (rank, (call, more)) in ranks.iter().zip(batch.arguments.iter().map(Arguments::calls)) {
                    all.extend(
                        [call].into_iter().chain(more).map(|call| (rank.comm, call, rank.place.queue())),
                    );
                }
                // SAFETY: the buffers hold the largest case, and are left alone until the calls are done.
                repeat(&mut || Ok(unsafe { submit(&all, self.settings.layout == Layout::Group) }?))
            }
            Work::Nccl => {
                let (nccl, members) = self.nccl.as_ref().context("NCCL is not loaded")?;
                repeat(&mut || {
                    nccl.for_each(
                        members.iter().zip(ranks).zip(&batch.arguments),
                        |((member, rank), arguments)| {
                            // SAFETY: as above, and a member is on its rank's GPU.
                            unsafe {
                                nccl.call(case, rank.comm, arguments, member, rank.place.stream()?.handle())
                            }
                        },
                    )
                })
            }
            Work::Copy => repeat(&mut || {
                calls().try_for_each(|(rank, Buffers { input, output })| {
                    rank.place.copy(input.part(0, input.len().min(output.len())), output)
                })
            }),
            Work::EmptyKernel => {
                repeat(&mut || ranks.iter().try_for_each(|rank| rank.place.stream()?.launch_empty_kernel()))
            }
        }
    }
}
