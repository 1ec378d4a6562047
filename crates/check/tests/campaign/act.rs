//! One job of the campaign: a random program, and the fault that befalls it. All follows from a seed.

use std::hash::Hash;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti::{DType, Op};
use tutti_check::{Case, Collective, Kind, Pattern, hash};

use crate::namespaces::Switch;
use clap::ValueEnum;
use tutti_check::serving::{ExpertsCase, ServingCall, ServingCase, Shape};

pub(crate) const MOST_RANKS: usize = 8;
/// Across hosts, the player of index `n` is on host `n % HOSTS`.
pub(crate) const HOSTS: usize = 4;
pub(crate) const HOST_TIMEOUT: Duration = Duration::from_secs(1);
/// That of an act in which no wait should last until the timeout.
pub(crate) const LONG_TIMEOUT: Duration = Duration::from_secs(30);
pub(crate) const STEPS: usize = 6;
/// The elements in the larger buffer of a case.
const TOTALS: [usize; 5] = [8, 200, 5000, 60_000, 400_000];
pub(crate) const ARENA: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Fault {
    /// SIGKILL.
    Kill,
    /// SIGSTOP, for a moment.
    Stop,
    /// SIGSTOP, for longer than the timeout.
    Freeze,
    /// A sleep before a call.
    Delay,
    /// A sleep for longer than the timeout.
    Late,
    Mismatch,
    /// From another thread.
    Abort,
    /// The communicator is dropped.
    Leave,
    /// Some hosts are cut off from the rest, for less than the host timeout.
    Outage,
    /// The same for longer, but it ends about when ranks notice, or shrink.
    HealingPartition,
    /// The same for good.
    Partition,
}

impl Fault {
    pub(crate) fn is_of_network(self) -> bool {
        matches!(self, Self::Outage | Self::HealingPartition | Self::Partition)
    }
}

/// Where the ranks of a campaign are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Stage {
    Cpu,
    Gpu,
    /// On the CPUs of hosts that are network namespaces.
    Hosts,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Act {
    pub(crate) seed: u64,
    pub(crate) stage: Stage,
    pub(crate) ranks: usize,
    /// The player of each rank, unless one has them all.
    pub(crate) players: [usize; MOST_RANKS],
    /// The process that has all ranks as threads, if there is one. Only process 1 has CUDA's queues to spare.
    pub(crate) threads_of: Option<usize>,
    pub(crate) fault: Fault,
    pub(crate) victim: usize,
    /// The step at which the fault's timer starts, or none for set-up.
    pub(crate) step: Option<usize>,
    /// A rank that is killed while the others shrink.
    pub(crate) second_victim: Option<usize>,
}

impl Act {
    pub(crate) fn new(seed: u64, stage: Stage, under_mps: bool) -> Self {
        use Fault::*;
        let roll = |what: &str, sides: usize| hash((seed, what)) as usize % sides;
        let mut faults = vec![Delay, Late, Mismatch, Mismatch, Abort, Leave];
        // A client of MPS that is killed in a kernel can take the others with it.
        if !under_mps {
            faults.extend([Stop, Freeze, Kill, Kill, Kill, Kill]);
        }
        let (ranks, mut players) = (2 + roll("ranks", MOST_RANKS - 1), std::array::from_fn(|rank| rank));
        if stage == Stage::Hosts {
            faults.extend([
                Outage,
                HealingPartition,
                HealingPartition,
                HealingPartition,
                Partition,
                Partition,
                Partition,
            ]);
            players.sort_by_key(|player| hash((seed, *player)));
            if players[..ranks].iter().all(|player| player % HOSTS == players[0] % HOSTS) {
                players.swap(1, 2);
            }
        }
        let (fault, victim) = (faults[roll("fault", faults.len())], roll("victim", ranks));
        let is_from_outside = matches!(fault, Kill | Stop | Freeze) || fault.is_of_network();
        let may_be_threads = !is_from_outside && !under_mps && stage != Stage::Hosts;
        let threads_of = (may_be_threads && roll("threads", 2) == 0).then(|| roll("process", 2));
        let has_second = ranks > 2
            && !under_mps
            && threads_of.is_none()
            && matches!(fault, Kill | Mismatch | Abort | Leave);
        let step = (!is_from_outside || roll("set-up", 3) != 0).then(|| roll("step", STEPS));
        let second_victim = (has_second && step.is_some() && roll("second", 3) == 0)
            .then(|| (victim + 1 + roll("whom", ranks - 1)) % ranks);
        Self { seed, stage, ranks, players, threads_of, fault, victim, step, second_victim }
    }

    pub(crate) fn on_gpu(&self) -> bool {
        self.stage == Stage::Gpu
    }

    pub(crate) fn host_of(&self, rank: usize) -> usize {
        if self.stage == Stage::Hosts { self.players[rank] % HOSTS } else { 0 }
    }

    /// The hosts that a fault of the network cuts off: the victim's and maybe more, but not all that have ranks.
    pub(crate) fn island(&self) -> Vec<usize> {
        let own = self.host_of(self.victim);
        let spared = (0..self.ranks).map(|rank| self.host_of(rank)).find(|host| *host != own);
        (0..HOSTS)
            .filter(|host| *host == own || Some(*host) != spared && self.roll(("island", host), 3) == 0)
            .collect()
    }

    /// How long they stay cut off, if that ends.
    pub(crate) fn outage(&self) -> Option<Duration> {
        match self.fault {
            Fault::Outage => Some(HOST_TIMEOUT * self.roll("outage", 70) as u32 / 100),
            Fault::HealingPartition => {
                Some(HOST_TIMEOUT + Duration::from_millis(self.roll("outage", 3000) as u64))
            }
            _ => None,
        }
    }

    pub(crate) fn roll(&self, what: impl Hash, sides: usize) -> usize {
        hash((self.seed, what)) as usize % sides
    }

    /// A random time up to `most`, as likely to be in one decade as in the next.
    pub(crate) fn moment(&self, what: &str, most: Duration) -> Duration {
        most.mul_f64(0.001f64.powf(self.roll(what, 1000) as f64 / 1000.0))
    }

    /// Short only where nothing else can end the wait. A rank that dies before set-up is one that never came.
    pub(crate) fn timeout(&self) -> Duration {
        match self.fault {
            Fault::Freeze | Fault::Late => Duration::from_secs(1 + u64::from(self.stage != Stage::Cpu)),
            Fault::Kill if self.step.is_none() => Duration::from_secs(2),
            Fault::Partition if self.step.is_none() => Duration::from_secs(4),
            Fault::HealingPartition if self.step.is_none() => Duration::from_secs(6),
            _ => LONG_TIMEOUT,
        }
    }

    /// How long the victim stays stopped, at least.
    pub(crate) fn stop_time(&self) -> Duration {
        let tenths = 13 + self.roll("frozen", if self.step.is_some() { 5 } else { 30 }) as u32;
        if self.fault == Fault::Freeze {
            self.timeout() * tenths / 10
        } else {
            self.moment("stopped", Duration::from_millis(300))
        }
    }

    /// The serving call that takes the place of a step's collective, if one does. Its arguments are as for [`Self::case`].
    pub(crate) fn serving_case(
        &self,
        (life, step): (usize, usize),
        rank: usize,
        ranks: usize,
    ) -> Option<ServingCase> {
        let call = *ServingCall::value_variants().get(self.roll((life, step, "serving"), 10))?;
        let may_replay = self.on_gpu() && self.threads_of != Some(0);
        let case = ServingCase::drawn(call, DType::BF16, hash((self.seed, life, step)), ranks, may_replay);
        // So that it fits in the arena.
        let case = ServingCase { tokens: case.tokens.min(7), ..case };
        let disagrees =
            self.fault == Fault::Mismatch && (life, Some(step), rank) == (0, self.step, self.victim);
        Some(match case.call {
            _ if !disagrees => case,
            Shape::Norm(_) => ServingCase { tokens: case.tokens + 1, ..case },
            Shape::Experts(own) => {
                ServingCase { call: Shape::Experts(ExpertsCase { quantizes: !own.quantizes, ..own }), ..case }
            }
        })
    }

    /// What a rank calls at a step. `life` counts the shrinks so far, and `ranks` is how many are left.
    pub(crate) fn case(&self, (life, step): (usize, usize), rank: usize, ranks: usize) -> Case {
        let roll = |what: &str, sides| self.roll((life, step, what), sides);
        let disagrees = self.fault == Fault::Mismatch && (life, Some(step)) == (0, self.step);
        let all = Collective::two_sided();
        let collective = all[roll("collective", all.len() - usize::from(disagrees))];
        let dtype = [DType::F32, DType::BF16, DType::I64, DType::U8][roll("type", 4)];
        let case = Case {
            collective,
            op: [Op::Sum, Op::Max][roll("operator", 2)],
            // The last root of a send is the rank itself, with whom nobody could disagree.
            root: if collective.has_root() { roll("root", ranks - usize::from(disagrees)) } else { 0 },
            pattern: [Pattern::Even, Pattern::Skewed, Pattern::Ragged]
                [roll("pattern", if disagrees { 1 } else { 3 })],
            in_place: collective.can_be_in_place() && roll("in place", 3) == 0,
            kind: [Kind::Plain, Kind::Symmetric][roll("buffers", 2)],
            graph: self.on_gpu() && self.threads_of != Some(0) && roll("graph", 3) == 0,
            ..Case::sum(dtype, TOTALS[roll("size", TOTALS.len())] / collective.most_shards(ranks))
        };
        match roll("difference", 4) {
            _ if !disagrees || rank != self.victim => case,
            0 => Case { dtype: DType::I32, ..case },
            1 if collective.reduces() => Case { op: Op::Min, ..case },
            2 if collective != Collective::SendReceive => {
                Case { collective: Collective::Barrier, in_place: false, ..case }
            }
            // Its counts are data, on which ranks need not agree.
            _ if collective == Collective::AllToAllCounted => Case { dtype: DType::U32, ..case },
            _ => Case { count: case.count + 1, ..case },
        }
    }
}

/// What the director tells a process, a line for each act.
#[derive(Serialize, Deserialize)]
pub(crate) struct Cue {
    pub(crate) act: Act,
    /// The unique id, or across hosts the address to meet at.
    pub(crate) id: String,
    pub(crate) ranks: Vec<usize>,
    pub(crate) switch: Option<Switch>,
}

/// What a process tells the director, a line for each.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum News {
    /// It holds no more than it did before its first act.
    Idle,
    /// The first victim's fault comes now.
    Struck(f64),
    /// A rank has had an error.
    Failed,
    Done(Report),
    Broken(String),
}

/// How an act went for a rank. Times are by the host's clock.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) rank: usize,
    /// The first error's kind, ranks, message and time.
    pub(crate) failure: Option<(String, Vec<usize>, String, f64)>,
    /// When its first shrink began and ended.
    pub(crate) shrink: Option<[f64; 2]>,
    /// Whether a shrink has ended for lack of a quorum.
    pub(crate) had_no_quorum: bool,
    /// The first ranks of those that it finished the program with, if it did.
    pub(crate) members: Option<Vec<usize>>,
    pub(crate) checked_calls: usize,
}
