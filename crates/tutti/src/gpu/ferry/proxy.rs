//! The thread that makes a rank's GPU calls across hosts, each when its kernel has started.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::Porter;
use crate::Result;
use crate::api::Request;
use crate::error::{CallName, lock};
use crate::net::{Collectives, Errands, FarErrand, KernelWatch, Net, Transfers};

/// How long it polls for a kernel that it expects. The program's own work comes between calls, and nothing rings after it.
const POLLING: Duration = Duration::from_millis(20);
/// Its sleeps after that, and while it expects none.
const DOZE: Duration = Duration::from_micros(400);
const SLEEP: Duration = Duration::from_millis(50);

/// What one kernel stands for.
pub(in crate::gpu) enum Cargo {
    Collective(Request),
    /// They progress together.
    Transfers(Vec<Request>),
    /// A one-sided call.
    Errand(Arc<Errands>, FarErrand),
}

pub(super) struct Crossing {
    pub(super) cargo: Cargo,
    pub(super) blocks: usize,
    /// A graph keeps the kernel's memory through this.
    pub(super) _porter: Arc<Porter>,
}

/// The crossings whose kernels may yet start, by the number that those announce.
#[derive(Default)]
pub(super) struct Timetable {
    pub(super) booked: u64,
    pub(super) once: HashMap<u64, Arc<Crossing>>,
    pub(super) in_graphs: HashMap<u64, Weak<Crossing>>,
}

/// What the thread shares with its rank.
#[derive(Default)]
pub(super) struct Office {
    pub(super) timetable: Mutex<Timetable>,
    pub(super) is_busy: AtomicBool,
    pub(super) is_closed: AtomicBool,
}

struct Proxy<'a> {
    net: &'a Net,
    porter: &'a Porter,
    office: &'a Office,
    collectives: Collectives,
    transfers: Arc<Mutex<Transfers>>,
    /// The number of the latest collective. Each replay counts.
    calls: u64,
}

/// Serves until the communicator fails or is dropped.
pub(super) fn serve(net: &Arc<Net>, porter: &Arc<Porter>, office: &Office, first_call: u64) {
    let mut proxy = Proxy {
        net,
        porter,
        office,
        collectives: Collectives::on_gpu(net.clone(), porter.clone()),
        transfers: Arc::new(Mutex::new(Transfers::new(net.clone(), Some(porter.clone())))),
        calls: first_call,
    };
    // UCX finds GPU memory through the thread's context.
    let _current = porter.device.enter_beside_captures();
    while let Some(crossing) = proxy.await_kernel() {
        office.is_busy.store(true, Relaxed);
        porter.begin(crossing.blocks);
        // SAFETY: whoever launched the kernel has lent the buffers until it ends.
        let outcome = unsafe { proxy.carry(&crossing.cargo) }.and_then(|()| porter.end());
        office.is_busy.store(false, Relaxed);
        if outcome.is_err() {
            break;
        }
    }
}

impl Drop for Proxy<'_> {
    /// Peers must hear why before they find their lines closed, and UCX must let go of the buffers before the call ends.
    fn drop(&mut self) {
        lock(&self.transfers).close();
        self.collectives.close();
        self.porter.stop();
    }
}

impl Proxy<'_> {
    fn await_kernel(&self) -> Option<Arc<Crossing>> {
        let (mut since, mut watch) = (Instant::now(), KernelWatch::new(self.net));
        while !self.office.is_closed.load(Relaxed) && self.porter.control.check().is_ok() {
            if let Some(number) = self.porter.take_arrival() {
                let mut timetable = lock(&self.office.timetable);
                return timetable
                    .once
                    .remove(&number)
                    .or_else(|| timetable.in_graphs.get(&number)?.upgrade());
            }
            watch.keep();
            let is_empty = |timetable: &Timetable| {
                timetable.once.is_empty()
                    && timetable.in_graphs.values().all(|crossing| crossing.strong_count() == 0)
            };
            if since.elapsed() < DOZE {
                std::thread::yield_now();
            } else if is_empty(&lock(&self.office.timetable)) {
                std::thread::park_timeout(SLEEP);
                since = if is_empty(&lock(&self.office.timetable)) { since } else { Instant::now() };
            } else if since.elapsed() < POLLING {
                std::thread::yield_now();
            } else {
                std::thread::sleep(DOZE);
            }
        }
        None
    }

    /// An error has failed the communicator.
    ///
    /// # Safety
    /// The cargo's buffers must be lent until its kernel ends.
    unsafe fn carry(&mut self, cargo: &Cargo) -> Result<()> {
        // SAFETY: passed on, and after an error no line has the buffers.
        unsafe {
            match cargo {
                Cargo::Collective(request) => {
                    self.calls += 1;
                    self.porter.control.note(0, CallName { on_gpu: true, number: self.calls }, &request.call);
                    self.collectives.run(request, self.calls)
                }
                Cargo::Transfers(requests) => {
                    let tickets: Vec<_> =
                        requests.iter().map(|request| Transfers::post(&self.transfers, request)).collect();
                    tickets.iter().try_for_each(|ticket| ticket.complete())
                }
                Cargo::Errand(errands, far) => errands.send(far, Some(self.porter)).map(drop),
            }
        }
    }
}
