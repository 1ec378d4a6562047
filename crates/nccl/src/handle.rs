//! What stands behind an `ncclComm_t`. A call holds it while it runs, so another thread may abort it meanwhile.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, mpsc};
use std::time::Duration;

use tutti::raw::{Reduction, Registration};
use tutti::{Communicator, DType, Health};
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_ffi::{Failure, Outcome};

use crate::abi::Handle;

/// How long a rank's last calls have to end by themselves before a stop fails them, and so its peers'.
const GRACE: Duration = Duration::from_millis(250);
/// How long they then have to give up. Those that take longer are queued behind other work.
const LAST_WAIT: Duration = Duration::from_millis(500);
/// How long a shrink that aborts lets the other survivors come first. They may be waiting for the calls that it ends.
const SURVIVORS_WAIT: Duration = Duration::from_secs(10);

static COMMS: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

/// A number for a communicator, a window or a registration, which looks like an aligned pointer.
pub(crate) fn fresh_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1 << 12);
    NEXT.fetch_add(64, SeqCst)
}

#[derive(Default)]
pub(crate) struct Comm {
    /// Each window's address.
    pub(crate) windows: Mutex<BTreeMap<Handle, (usize, Registration)>>,
    pub(crate) registrations: Mutex<BTreeMap<Handle, Registration>>,
    pub(crate) operators: Mutex<BTreeMap<i32, (DType, Reduction<'static>)>>,
    /// Set once the ranks have met, so that an abort reaches the wait for their GPUs.
    pub(crate) inner: OnceLock<Communicator>,
    pub(crate) is_ready: AtomicBool,
    pub(crate) blocks: bool,
    /// Its [async jobs](crate::group::AsyncJob) that are running.
    pub(crate) async_jobs: AtomicUsize,
    /// The threads that are launching its calls.
    pub(crate) launchers: AtomicUsize,
    /// Communicators that its async jobs have made, and not yet handed out.
    children: Mutex<Vec<Health>>,
    /// That of its latest async jobs, if no call could return it.
    pub(crate) failure: Mutex<Option<Failure>>,
    /// Whether it has been revoked or aborted, and whether the latter.
    pub(crate) is_stopped: AtomicBool,
    pub(crate) is_aborted: AtomicBool,
    /// Whether its failure has been printed.
    pub(crate) has_warned: AtomicBool,
    /// The latest from `ncclCommGetUniqueId`, whose maker need not pass it to `ncclCommGrow`.
    pub(crate) id_to_grow: Mutex<Option<tutti::UniqueId>>,
}

impl Comm {
    /// Makes a handle for a communicator that is ready, or else has yet to be made.
    pub(crate) fn enter(ready: Option<Communicator>, blocks: bool) -> (Handle, Arc<Self>) {
        let is_ready = ready.is_some().into();
        let inner = ready.map_or_else(OnceLock::new, OnceLock::from);
        let handle = fresh_handle();
        let comm = Arc::new(Self { inner, is_ready, blocks, ..Self::default() });
        COMMS.write().unwrap_or_else(PoisonError::into_inner).insert(handle, comm.clone());
        (handle, comm)
    }

    #[inline]
    pub(crate) fn get(handle: Handle) -> Outcome<Arc<Self>> {
        COMMS
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .get(&handle)
            .cloned()
            .ok_or_else(|| unknown(handle))
    }

    /// Ends the handle. The communicator goes with the last call that holds it.
    pub(crate) fn take(handle: Handle) -> Outcome<Arc<Self>> {
        COMMS.write().unwrap_or_else(PoisonError::into_inner).remove(&handle).ok_or_else(|| unknown(handle))
    }

    /// The communicator, once it has been made.
    #[inline]
    pub(crate) fn ready(&self) -> Outcome<&Communicator> {
        let unready = || {
            Failure::argument(
                "the communicator is still being made; end the group, or poll ncclCommGetAsyncError",
            )
        };
        match self.inner.get() {
            Some(inner) if self.is_ready.load(SeqCst) => Ok(inner),
            _ => Err(lock(&self.failure).clone().unwrap_or_else(unready)),
        }
    }

    /// The same, unless it has been revoked.
    #[inline]
    pub(crate) fn working(&self) -> Outcome<&Communicator> {
        if self.is_stopped.load(SeqCst) {
            return Err(Failure::usage("the communicator has been revoked; split, shrink or destroy it"));
        }
        self.ready()
    }

    /// Ends this rank's work, and returns whether it is over. That fails the peers only if there is some, since many
    /// programs leave by an abort.
    pub(crate) fn stop(&self) -> bool {
        self.is_stopped.store(true, SeqCst);
        let has_threads = || self.async_jobs.load(SeqCst) + self.launchers.load(SeqCst) > 0;
        let is_idle =
            |time| !has_threads() && self.inner.get().is_none_or(|inner| inner.is_idle_within(time));
        if is_idle(GRACE) {
            return true;
        }
        // An async job that is only just starting would miss a single abort.
        Backoff::without_polling().until(LAST_WAIT, || {
            self.inner.get().inspect(|inner| inner.abort());
            lock(&self.children).iter().for_each(Health::abort);
            is_idle(Duration::ZERO)
        })
    }

    /// Shrinks, and ends this rank's calls as late as it can. That fails the peers, and a watchdog would end a survivor which sees
    /// the failure before it has begun its own shrink.
    pub(crate) fn shrink_and_stop(
        &self,
        config: &tutti::Config,
        excluded: &[usize],
    ) -> Outcome<Communicator> {
        let inner = self.ready()?;
        self.is_stopped.store(true, SeqCst);
        let end_calls = || {
            if self.launchers.load(SeqCst) > 0 || !inner.is_idle_within(GRACE) {
                inner.abort_calls();
                inner.is_idle_within(LAST_WAIT);
            }
        };
        std::thread::scope(|scope| {
            // Its sender goes when the shrink returns.
            let (_shrinking, has_returned) = mpsc::channel::<()>();
            let timer = move || {
                if has_returned.recv_timeout(SURVIVORS_WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
                    end_calls();
                }
            };
            if std::thread::Builder::new().name("tutti-nccl".to_owned()).spawn_scoped(scope, timer).is_err() {
                end_calls();
            }
            Ok(config.shrink_then(inner, excluded, &end_calls).inspect_err(|_| end_calls())?)
        })
    }

    /// Runs `work`, during which a stop of this communicator aborts `child` too.
    pub(crate) fn guarding<T>(&self, child: &Communicator, work: impl FnOnce() -> T) -> T {
        lock(&self.children).push(child.health());
        let outcome = work();
        lock(&self.children).pop();
        outcome
    }

    /// An async job asks before it starts, and before it writes to its caller's memory, which may be gone after an abort.
    pub(crate) fn check_is_wanted(&self) -> Outcome {
        // One that is still to be made goes to its meeting, to tell the other ranks.
        if self.is_aborted.load(SeqCst) && self.is_ready.load(SeqCst) {
            Err(Failure::usage("the communicator has been aborted"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn window(&self, window: Handle) -> Outcome<usize> {
        let unknown = || Failure::argument("the window is not one of this communicator's");
        lock(&self.windows).get(&window).map(|(address, _)| *address).ok_or_else(unknown)
    }
}

#[cold]
fn unknown(handle: Handle) -> Failure {
    match handle {
        0 => Failure::argument("`comm` is a null pointer"),
        _ => Failure::argument(format_args!("{handle:#x} is not a communicator, or has been destroyed")),
    }
}

/// Lets a test look at the communicator behind a handle.
pub fn inspect<T>(handle: Handle, look: impl FnOnce(&Communicator) -> T) -> Option<T> {
    Comm::get(handle).ok()?.ready().ok().map(look)
}
