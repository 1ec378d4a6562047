//! What the ranks of one communicator share, and each process's part in it. No rank is special here, so all of it
//! outlives rank 0, and outlives a failure.

mod barrier;
mod control;
mod failure;
mod fault;
mod flight_recorder;
mod inspect;
mod layout;
mod membership;
mod status;
mod waits;
mod watchdog;

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Zeroable;
use serde::{Deserialize, Serialize};
use tutti_base::error::Doing;
use tutti_base::monitor::Task;
use tutti_base::os::memory;
use tutti_base::os::process::{self, PerProcess};
use tutti_base::os::socket::Socket;
use tutti_base::settings::Settings;
use tutti_base::settings::table::{Subject, Tuned, cpu_model};
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_plan::LinkClass;
use tutti_plan::{MAX_RANKS, Placement, Tuning};

pub use barrier::{CallHeader, NodeBarrier};
pub use control::{ChildRank, Control};
pub use fault::{Fault, FaultKind, misaligned, mistake, no_such_pe, outside_heap, overflow, unequal_ends};
pub use inspect::{RunningCommunicator, RunningRank, running_communicators};
pub use layout::{ConnectionSet, Layout, Mailbox, P2pPlaces, ShardSlot};
pub use membership::JoinRequest;
pub use waits::{HostWait, Wait};

pub use status::{AbortFlag, GpuStatus, RankStatus, WaitRecord, WaitSite};

/// Who is in a node group.
#[derive(Clone, Serialize, Deserialize)]
pub struct MemberList {
    /// Random and secret. By it, ranks of one process find each other, and survivors their next rendezvous.
    pub name: [u64; 2],
    /// The cores that at least one rank may run on.
    cores: usize,
    /// Each rank's.
    processes: Vec<u64>,
    /// The row of the founder's tuning table.
    tuned: Tuned,
}

impl MemberList {
    /// Takes each rank's process and allowed cores, in rank order.
    pub fn new(ranks: impl Iterator<Item = (u64, [u64; 16])>) -> Result<Self> {
        let mut processes = Vec::new();
        let mut all_cores = [0; 16];
        for (process, cores) in ranks {
            processes.push(process);
            all_cores = std::array::from_fn(|word| all_cores[word] | cores[word]);
        }
        let cores = all_cores.iter().map(|word| word.count_ones() as usize).sum();
        Ok(Self { name: bytemuck::cast(process::random::<16>()?), cores, processes, tuned: Tuned::zeroed() })
    }

    /// Whether one that has come in a message can be used.
    pub(crate) fn is_sound(&self) -> bool {
        (1..=MAX_RANKS).contains(&self.size())
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.processes.len()
    }

    pub fn cores(&self) -> usize {
        self.cores
    }

    pub fn is_crowded(&self) -> bool {
        self.size() > self.cores
    }

    /// The lowest rank in the process of `rank`, which acts for that process.
    pub fn leader_of(&self, rank: usize) -> usize {
        self.processes.iter().position(|process| *process == self.processes[rank]).unwrap_or(rank)
    }

    /// One rank of each process.
    pub fn leaders(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|rank| self.leader_of(*rank) == *rank)
    }

    /// The ranks in the process of `rank`.
    pub fn ranks_of_process(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(move |other| self.processes[*other] == self.processes[rank])
    }

    /// What a row of the tuning table must be for, to serve these ranks.
    pub fn subject(&self, hardware: String, placement: Placement) -> Subject {
        Subject { hardware, placement, is_one_process: self.is_one_process(), ranks: self.size() }
    }

    fn is_one_process(&self) -> bool {
        self.leaders().count() == 1
    }

    /// The host takes at most half of a limit on scratch, and leaves the rest to a GPU.
    fn layout(&self, settings: &Settings) -> Result<Layout> {
        let lay_out = |overrides| {
            let tuning = Tuning::new(Placement::Host, LinkClass::HostMemory, self.size(), 1, &overrides);
            Layout::new(self.size(), tuning, Control::bytes(self.size()), settings.inter_node_scratch)
        };
        settings.within_scratch(self.tuned, lay_out, |layout| 2 * layout.bytes_per_rank())
    }
}

/// A socket whose two ends every process holds. One rank lays descriptors on it, and the others take them.
pub(crate) struct DescriptorSocket {
    pub(crate) lay: Socket,
    pub(crate) take: Socket,
}

/// All that a process needs to enter a node group.
pub(crate) struct ShmHandles {
    pub(crate) member_list: MemberList,
    memory: OwnedFd,
    descriptor_socket: DescriptorSocket,
}

impl ShmHandles {
    pub(crate) fn new(mut member_list: MemberList, settings: &Settings) -> Result<Self> {
        member_list.tuned = settings.table.find(|| Some(member_list.subject(cpu_model(), Placement::Host)));
        let memory = memory::create(member_list.layout(settings)?.end)?;
        rustix::io::write(&memory, &Control::OPENING).doing("write to shared memory")?;
        let (lay, take) = Socket::pair()?;
        Ok(Self { member_list, memory, descriptor_socket: DescriptorSocket { lay, take } })
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.memory.as_fd(), self.descriptor_socket.lay.as_fd(), self.descriptor_socket.take.as_fd()]
    }

    pub(crate) fn received(member_list: MemberList, descriptors: Vec<OwnedFd>) -> Result<Self> {
        if !member_list.is_sound() {
            return Err(Error::usage("the rendezvous sent a damaged list of ranks"));
        }
        // The kernel drops the descriptors that a process has no room for.
        let descriptors = descriptors.try_into().map_err(|_| rustix::io::Errno::MFILE);
        let [memory, lay, take]: [OwnedFd; 3] = descriptors.doing("receive the job's memory")?;
        Ok(Self {
            member_list,
            memory,
            descriptor_socket: DescriptorSocket { lay: lay.into(), take: take.into() },
        })
    }
}

/// One process's part in a node group, shared by its ranks.
pub struct NodeGroup {
    pub member_list: MemberList,
    pub control: Arc<Control>,
    pub layout: Layout,
    pub(crate) descriptor_socket: DescriptorSocket,
    /// Where this process's leader leaves something for the process's other ranks.
    pub(crate) broadcast_slot: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
    /// The same memory, as further ranks of this process received it. Closing one would drop our presence lock.
    twins: Mutex<Vec<OwnedFd>>,
    watchdog: Mutex<Option<Task>>,
}

impl NodeGroup {
    /// Founds a node group whose ranks are all in this process.
    pub fn within_process(size: usize, settings: &Settings) -> Result<Arc<Self>> {
        let member_list =
            MemberList::new(std::iter::repeat_n((process::identity()?, process::allowed_cores()), size))?;
        Self::enter(ShmHandles::new(member_list, settings)?, settings)
    }

    /// Maps a node group, or finds that another rank of this process has.
    pub(crate) fn enter(shm_handles: ShmHandles, settings: &Settings) -> Result<Arc<Self>> {
        static GROUPS: PerProcess<Mutex<Vec<Weak<NodeGroup>>>> = PerProcess::empty();
        let ShmHandles { member_list, memory, descriptor_socket } = shm_handles;
        let identity = process::identity()?;
        let mut groups = lock(GROUPS.get(identity));
        groups.retain(|node_group| node_group.strong_count() > 0);
        if let Some(node_group) = groups
            .iter()
            .filter_map(Weak::upgrade)
            .find(|node_group| node_group.member_list.name == member_list.name)
        {
            lock(&node_group.twins).push(memory);
            return Ok(node_group);
        }
        let leader = member_list.processes.iter().position(|process| *process == identity);
        let leader = leader.ok_or_else(|| Error::usage("the rendezvous left this process out"))?;
        let layout = member_list.layout(settings)?;
        let control = Arc::new(Control::new(memory, layout.end, member_list.clone(), identity, leader)?);
        let node_group = Arc::new(Self {
            member_list,
            control,
            layout,
            descriptor_socket,
            broadcast_slot: Default::default(),
            twins: Default::default(),
            watchdog: Default::default(),
        });
        groups.push(Arc::downgrade(&node_group));
        Ok(node_group)
    }

    /// Has the monitor watch it, once all processes show their presence.
    pub fn watch(&self) -> Result<()> {
        let mut watchdog = lock(&self.watchdog);
        if watchdog.is_none() {
            *watchdog = Some(watchdog::start(self.control.clone())?);
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.member_list.size()
    }

    pub fn is_one_process(&self) -> bool {
        self.member_list.is_one_process()
    }
}
