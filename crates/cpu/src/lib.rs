//! Tutti's engine for host memory: the planning crate's schedules, run over shared memory.
//!
//! It is internal to Tutti, and its API may change in any release.

#![expect(missing_docs, reason = "an internal item has a comment only where its name does not say enough")]

mod all_to_all;
mod executor;
mod frame_ring;
mod fused;
pub mod heap;
mod link;
mod memory_ops;
mod p2p;
mod reduce_copy;
mod rounds;
mod shared;
mod wait;

use std::sync::{Arc, OnceLock};

pub use fused::run_fused;
pub use link::ShmLink;
pub use memory_ops::HostMemory;
use p2p::Connections;
use tutti_base::env::variable;
use tutti_base::op::HostRequest;
use tutti_base::op::RegistrationKey;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::{HostEngine, Window};
use tutti_control::node::{ConnectionSet, NodeGroup};
use tutti_plan::{Protocol, Schedule};
use tutti_simd::Simd;

use executor::HostExecutor;
use rounds::Rounds;

pub use reduce_copy::check_operator;
pub use wait::Waiter;

/// The atomics under [`rounds`], which its model test swaps for loom's.
mod sync {
    pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
}

pub fn chosen_simd() -> Result<Simd> {
    static CHOSEN: OnceLock<Result<Simd>> = OnceLock::new();
    let choose = || match variable::<String>("TUTTI_SIMD")? {
        None => Ok(Simd::best()),
        Some(name) => Simd::named(&name.to_ascii_lowercase()).ok_or_else(|| {
            let choices: Vec<_> = Simd::available().map(|simd| simd.to_string()).collect();
            Error::argument(format!("TUTTI_SIMD={name} is not valid: this CPU has {}", choices.join(", ")))
        }),
    };
    CHOSEN.get_or_init(choose).clone()
}

/// The vector instructions that host calls use: `avx512`, `avx2` or `portable`.
pub fn simd() -> String {
    chosen_simd().unwrap_or(Simd::best()).to_string()
}

/// One rank's state for collectives.
pub struct Collectives {
    pub(crate) node_group: Arc<NodeGroup>,
    pub(crate) rank: usize,
    /// The number of the latest call.
    calls: u64,
    rounds: Rounds,
    pub(crate) simd: Simd,
    /// For the exchanges of uneven collectives.
    connections: Connections,
    /// Every rank's, during a premultiplied sum.
    scalars: Vec<u64>,
}

impl Collectives {
    pub fn new(node_group: Arc<NodeGroup>, rank: usize) -> Result<Self> {
        Ok(Self {
            rounds: Rounds::new(rank, node_group.size()),
            calls: 0,
            simd: chosen_simd()?,
            connections: Connections::new(
                node_group.clone(),
                rank,
                ConnectionSet::Collectives,
                chosen_simd()?,
            ),
            scalars: Vec::new(),

            node_group,
            rank,
        })
    }

    /// Lets calls on a window go direct. All ranks adopt the same windows in the same order.
    pub fn adopt(&mut self, window: &Arc<Window>) {
        self.connections.adopt(window);
    }

    /// The registration key of a call across hosts. There, only windows go direct, since nothing takes a lease on a peer's buffer.
    pub fn window_key(&self, request: &HostRequest) -> RegistrationKey {
        let key = self.connections.windows.key(&request.input, &request.output);
        key.filter(|_| self.node_group.layout.tuning.direct).unwrap_or_default()
    }

    #[inline]
    fn run_plan(&mut self, request: &HostRequest) -> Result<Protocol> {
        let schedule =
            Schedule::new(&request.call, self.rank, self.node_group.size(), &self.node_group.layout.tuning);
        if schedule.is_endless() {
            let why = "the scratch memory that TUTTI_TUNING or the tuning table sets is too small for it";
            return Err(self
                .node_group
                .control
                .fail(Error::refusal(request.call, self.rank, why), self.calls));
        }
        let is_direct = schedule.protocol == Protocol::Direct;
        let key = if is_direct {
            self.connections.key(&request.input, &request.output)
        } else {
            RegistrationKey::default()
        };
        HostExecutor::new(self, request, &schedule, key).run()
    }
}

impl HostEngine for Collectives {
    #[inline]
    fn run(&mut self, request: &HostRequest, number: u64) -> Result<Protocol> {
        self.calls = number;
        match request.all_to_all() {
            Some(all_to_all) => self.run_all_to_all(request, all_to_all),
            None => self.run_plan(request),
        }
    }
}
