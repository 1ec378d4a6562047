//! How the thread that makes a rank's GPU calls across hosts learns of each, when its kernel has started.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tutti_base::Result;
use tutti_base::op::{DeviceRequest, RegistrationKey, RemoteRma};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;

use super::ProxyKernel;
use tutti_plan::Protocol;

/// How long it polls for a kernel that it expects. The program's own work comes between calls, and nothing rings after it.
const POLLING: Duration = Duration::from_millis(20);
/// Its sleeps after that, and while it expects none.
const DOZE: Duration = Duration::from_micros(400);
const SLEEP: Duration = Duration::from_millis(50);

/// What one kernel stands for.
pub enum ProxyOp {
    /// With the key of its windows, if it may go direct.
    Collective(DeviceRequest, RegistrationKey),
    /// They progress together.
    Transfers(Vec<DeviceRequest>),
    /// A one-sided call, and whether this rank's side of it is ordinary host memory.
    RmaOp { remote: RemoteRma, is_pageable: bool },
}

pub(super) struct ProxyEntry {
    pub(super) proxy_op: ProxyOp,
    pub(super) blocks: usize,
    /// That of its call when it was made or captured.
    pub(super) number: u64,
    /// A graph keeps the kernel's memory through this.
    pub(super) _proxy_kernel: Arc<ProxyKernel>,
}

/// The entries whose kernels may yet start, by the number that those announce.
#[derive(Default)]
pub(super) struct PendingOps {
    pub(super) booked: u64,
    pub(super) once: HashMap<u64, Arc<ProxyEntry>>,
    pub(super) in_graphs: HashMap<u64, Weak<ProxyEntry>>,
}

/// What the thread shares with its rank.
#[derive(Default)]
pub(super) struct ProxyState {
    pub(super) pending_ops: Mutex<PendingOps>,
    pub(super) is_busy: AtomicBool,
    pub(super) is_closed: AtomicBool,
}

/// The thread's end of it.
pub struct ProxyQueue {
    pub proxy_kernel: Arc<ProxyKernel>,
    pub(super) proxy_state: Arc<ProxyState>,
}

impl ProxyQueue {
    /// Has `carry` make each call, until that fails, or the communicator does or is dropped.
    ///
    /// Whoever launched a call's kernel has lent its buffers until `carry` returns.
    pub fn serve(&self, mut carry: impl FnMut(&ProxyOp) -> Result<Protocol>) {
        let Self { proxy_kernel, proxy_state } = self;
        while let Some(proxy_entry) = self.await_kernel() {
            proxy_state.is_busy.store(true, Relaxed);
            proxy_kernel.begin(proxy_entry.blocks);
            let outcome = carry(&proxy_entry.proxy_op).and_then(|protocol| {
                if protocol == Protocol::Staged && matches!(proxy_entry.proxy_op, ProxyOp::Collective(..)) {
                    proxy_kernel.status().gpu.fell_back.store(proxy_entry.number, Relaxed);
                }
                proxy_kernel.end()
            });
            proxy_state.is_busy.store(false, Relaxed);
            if outcome.is_err() {
                break;
            }
        }
    }

    fn await_kernel(&self) -> Option<Arc<ProxyEntry>> {
        let mut backoff = Backoff::polling_for(POLLING).pausing_at_most(DOZE);
        while !self.proxy_state.is_closed.load(Relaxed) && self.proxy_kernel.control().check().is_ok() {
            if let Some(number) = self.proxy_kernel.take_arrival() {
                let mut pending_ops = lock(&self.proxy_state.pending_ops);
                return pending_ops
                    .once
                    .remove(&number)
                    .or_else(|| pending_ops.in_graphs.get(&number)?.upgrade());
            }
            let is_empty = |pending_ops: &PendingOps| {
                pending_ops.once.is_empty()
                    && pending_ops.in_graphs.values().all(|proxy_entry| proxy_entry.strong_count() == 0)
            };
            if backoff.waited() > DOZE && is_empty(&lock(&self.proxy_state.pending_ops)) {
                std::thread::park_timeout(SLEEP);
                if !is_empty(&lock(&self.proxy_state.pending_ops)) {
                    backoff.reset();
                }
            } else {
                backoff.pause();
            }
        }
        None
    }
}

impl Drop for ProxyQueue {
    fn drop(&mut self) {
        self.proxy_kernel.stop();
    }
}
