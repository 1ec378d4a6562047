//! Teams: communicators of some PEs. Within a host, their calls on the heap go direct.

use std::ops::Deref;
use std::sync::Arc;

use tutti_base::{Error, Result};
use tutti_plan::SetupStep;

use super::range::{Backing, SymmetricRange};
use super::remote::ServedTeam;
use crate::Communicator;
use crate::raw::TeamHandle;

enum Held<'c> {
    World(&'c Communicator),
    Own(Box<Communicator>),
}

/// Some of a heap's PEs. It dereferences to a [`Communicator`] of them, which has all collectives.
///
/// The communicator of a team that was split off fails by itself, as after [`Communicator::split`]. A collective inside a
/// kernel fails the heap's, whatever its team.
pub struct Team<'c> {
    /// Dropped while the communicator can still say whether its calls are over.
    gpu: Option<tutti_gpu::TeamMemory>,
    served: Option<ServedTeam>,
    comm: Held<'c>,
    range: Arc<SymmetricRange>,
    /// Those of its ranks.
    pes: Vec<usize>,
}

/// The step from each number to the next, if there is just one.
fn spacing(numbers: &[usize]) -> Option<isize> {
    let mut steps = numbers.windows(2).map(|pair| pair[1] as isize - pair[0] as isize);
    let first = steps.next().unwrap_or(1);
    steps.all(|step| step == first).then_some(first)
}

impl<'c> Team<'c> {
    pub(super) fn world(comm: &'c Communicator, range: Arc<SymmetricRange>) -> Result<Self> {
        Self::new(Held::World(comm), range, (0..comm.size()).collect())
    }

    /// Takes a communicator that was split off the world's.
    pub(super) fn node(comm: Communicator, range: Arc<SymmetricRange>) -> Result<Self> {
        let pes = comm.parents.clone();
        Self::new(Held::Own(Box::new(comm)), range, pes)
    }

    fn new(comm: Held<'c>, range: Arc<SymmetricRange>, pes: Vec<usize>) -> Result<Self> {
        let mut team = Self { gpu: None, served: None, comm, range, pes };
        match &team.range.backing {
            Backing::Host(window) => Communicator::adopt(&team, &mut *team.host()?, window),
            Backing::Gpu(heap) => {
                let rank = Communicator::gpu(&team)?;
                let mut host = team.host()?;
                let local_ranks: Option<Vec<_>> =
                    team.pes.iter().map(|pe| team.range.local_rank(*pe)).collect();
                let strides = [spacing(&team.pes), local_ranks.as_deref().and_then(spacing)];
                // No heap's name has the top bit.
                let name = team.net().map(|_| team.hash().wrapping_add(team.range.name) | 1 << 63);
                let memory = tutti_gpu::TeamMemory::new(
                    heap,
                    rank,
                    &mut *host,
                    &team.pes,
                    strides,
                    name,
                    &team.settings,
                )?;
                // No member may write another's scratch before that is served.
                let served = name
                    .map(|name| host.agree(Ok(ServedTeam::new(&team.range, &memory, name))))
                    .transpose()?;
                drop(host);
                (team.gpu, team.served) = (Some(memory), served.flatten());
            }
        }
        Ok(team)
    }

    /// The PE of a member.
    pub fn pe(&self, rank: usize) -> Option<usize> {
        self.pes.get(rank).copied()
    }

    pub(super) fn pes(&self) -> &[usize] {
        &self.pes
    }

    /// The rank of a PE, if it is a member.
    pub fn rank_of(&self, pe: usize) -> Option<usize> {
        self.pes.iter().position(|member| *member == pe)
    }

    /// The rank that a member has in another team of the same heap, if it is in that.
    pub fn translate(&self, rank: usize, other: &Team<'_>) -> Option<usize> {
        if Arc::ptr_eq(&self.range, &other.range) { other.rank_of(self.pe(rank)?) } else { None }
    }

    /// Makes a team of `size` members, whose rank `i` is this team's `start + i * stride`. The others get none.
    ///
    /// All members call this together with the same arguments, and it waits for them.
    pub fn split_strided(&self, start: usize, stride: isize, size: usize) -> Result<Option<Self>> {
        let stride = if size == 1 { 1 } else { stride };
        let last = start as i128 + stride as i128 * (size.min(self.size()) as i128 - 1);
        let is_rank = |rank: i128| (0..self.size() as i128).contains(&rank);
        if !(1..=self.size()).contains(&size) || stride == 0 || !is_rank(start as i128) || !is_rank(last) {
            return Err(Error::argument(format!(
                "split_strided: {size} ranks from {start} on, {stride} apart, are no part of a team of {}",
                self.size()
            )));
        }
        self.host()?.begin_with(
            SetupStep::SplitStrided,
            format_args!("start {start}, stride {stride}, size {size}"),
        )?;
        self.branch(start, stride, size)
    }

    /// Lays the members out in rows of `width`, of which the last may be short, and returns this member's row and column.
    ///
    /// All members call this together with the same width, and it waits for them.
    pub fn split_2d(&self, width: usize) -> Result<(Self, Self)> {
        if width == 0 {
            return Err(Error::argument("split_2d: a row needs at least one member"));
        }
        self.host()?.begin_with(SetupStep::Split2d, format_args!("rows of {width}"))?;
        let width = width.min(self.size());
        let x = self.rank() % width;
        let row_start = self.rank() / width * width;
        let row = self.branch(row_start, 1, width.min(self.size() - row_start))?;
        let column = self.branch(x, width as isize, (self.size() - x).div_ceil(width))?;
        row.zip(column).ok_or_else(|| Error::usage("this rank was left out of its own row or column"))
    }

    /// Makes a team of the members that pass the same `colour`, in their order. All call this together, and it waits for them.
    ///
    /// Kernels can make its collectives only if it is evenly spaced.
    pub fn split_by(&self, colour: u64) -> Result<Self> {
        self.adopt(self.split(Some(colour), 0)?)?
            .ok_or_else(|| Error::usage("this rank was left out of its own team"))
    }

    /// Members that pass the same `start` are one team.
    fn branch(&self, start: usize, stride: isize, size: usize) -> Result<Option<Self>> {
        let rank = (0..size as isize).find(|rank| start.wrapping_add_signed(rank * stride) == self.rank());
        self.adopt(self.split(rank.map(|_| start as u64), rank.unwrap_or(0) as i64)?)
    }

    /// Takes a communicator that was split off this team's.
    fn adopt(&self, part: Option<Communicator>) -> Result<Option<Self>> {
        let team = |part: Communicator| {
            let pes = part.parents.iter().map(|rank| self.pes[*rank]).collect();
            Self::new(Held::Own(Box::new(part)), self.range.clone(), pes)
        };
        part.map(team).transpose()
    }

    /// What kernels take as a `tutti::Team`. It is valid while the team and its heap live.
    pub fn handle(&self) -> Result<TeamHandle> {
        self.range.gpu()?;
        self.gpu
            .as_ref()
            .map(|gpu| TeamHandle(gpu.handle))
            .ok_or_else(|| Error::usage("the team has no GPU memory"))
    }

    /// Whether its collectives inside kernels reduce in a switch where they can. See [`Config::multicast`](crate::Config::multicast).
    pub fn multicasts(&self) -> bool {
        self.gpu.as_ref().is_some_and(tutti_gpu::TeamMemory::multicasts)
    }
}

impl Deref for Team<'_> {
    type Target = Communicator;

    #[inline]
    fn deref(&self) -> &Communicator {
        match &self.comm {
            Held::World(comm) => comm,
            Held::Own(comm) => comm,
        }
    }
}

impl std::fmt::Debug for Team<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Team(rank {} of the PEs {:?})", self.rank(), self.pes)
    }
}
