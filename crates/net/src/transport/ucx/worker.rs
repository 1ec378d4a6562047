//! What transports make progress on. Its lock also guards their endpoints and requests.

use std::io;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use tutti_base::Result;
use tutti_base::error::Doing;
use tutti_base::os::process::{self, PerProcess};
use tutti_base::settings::HOST_TIMEOUT;
use tutti_base::sync::lock;
use tutti_base::wait::Backoff;
use tutti_control::cluster::IdleProgress;

use super::Context;
use super::library::{
    EndpointFields, Handle, IN_PROGRESS, Library, Owned, RequestFields, Status, WorkerFields,
};
use crate::transport::Bytes;
use tutti_base::op::{DevicePtr, Direction, MemoryOps};

/// How long a request that has been called off has to end.
const CANCELLING: Duration = Duration::from_millis(200);

static WORKERS: PerProcess<Mutex<Vec<Weak<Worker>>>> = PerProcess::empty();

pub(crate) struct Worker {
    pub(super) ucx: &'static Library,
    pub(super) handle: Mutex<Owned>,
    pub(super) address: Vec<u8>,
    pub(super) events: RawFd,
    /// Counts the times that progress found something to do.
    pub(super) activity: AtomicU64,
    /// Until then it makes no progress: see [`Self::can_be_shared`].
    pub(super) has_endpoint: AtomicBool,
    was_used: AtomicBool,
    /// That of the GPU memory which it is given, if any.
    device: Option<Arc<dyn MemoryOps<DevicePtr>>>,
}

/// A send is complete once UCX has the data, so a process that exits without dropping its communicators must deliver that.
extern "C" fn deliver_at_exit() {
    let Ok(process) = process::identity() else { return };
    let workers: Vec<_> = lock(WORKERS.get(process)).iter().filter_map(Weak::upgrade).collect();
    let mut flushes: Vec<_> = workers
        .iter()
        .filter(|worker| worker.has_endpoint.load(Relaxed))
        .map(|worker| (worker, None))
        .collect();
    Backoff::without_polling().until(HOST_TIMEOUT, || {
        flushes.retain_mut(|(worker, pending)| {
            // SAFETY: this is an operation of that worker.
            let flush =
                |handle| unsafe { (worker.ucx.ucp_worker_flush_nbx)(handle, &RequestFields::default()) };
            // SAFETY: the flush and its request are of that worker.
            matches!(unsafe { worker.drive(pending, flush) }, Ok(false))
        });
        flushes.is_empty()
    });
}

impl Worker {
    pub(crate) fn new(
        Context { ucx, handle: Owned(context), .. }: Context,
        device: Option<Arc<dyn MemoryOps<DevicePtr>>>,
    ) -> Result<Arc<Self>> {
        const ONE_THREAD_AT_A_TIME: i32 = 1;
        static HOOK: Once = Once::new();
        let mut handle = null_mut();
        let mut address = null_mut();
        let mut len = 0;
        let fields = WorkerFields { mask: 1, thread_mode: ONE_THREAD_AT_A_TIME };
        let check = |status| ucx.check(status).doing("make a UCX worker");
        // SAFETY: the arguments are as UCX's header asks, and the address is copied before it is released.
        let worker = unsafe {
            check((ucx.ucp_worker_create)(context, &fields, &raw mut handle))?;
            let mut worker = Self {
                ucx,
                handle: Mutex::new(Owned(handle)),
                address: Vec::new(),
                events: -1,
                activity: Default::default(),
                has_endpoint: Default::default(),
                was_used: Default::default(),
                device,
            };
            check((ucx.ucp_worker_get_efd)(handle, &raw mut worker.events))?;
            check((ucx.ucp_worker_get_address)(handle, &raw mut address, &raw mut len))?;
            worker.address = std::slice::from_raw_parts(address, len).to_vec();
            (ucx.ucp_worker_release_address)(handle, address);
            Arc::new(worker)
        };
        // SAFETY: UCX has been loaded, so its own destructors run after the hook.
        HOOK.call_once(|| _ = unsafe { libc::atexit(deliver_at_exit) });
        let mut workers = lock(WORKERS.get(process::identity()?));
        workers.retain(|worker| worker.strong_count() > 0);
        workers.push(Arc::downgrade(&worker));
        Ok(worker)
    }

    /// UCX's TCP transport aborts the process if an endpoint is made for a dead peer whose own connection the worker has
    /// already taken. So there each transport has a worker of its own, which makes no progress before that has its endpoint.
    pub(crate) fn can_be_shared(context: Context) -> bool {
        context.has_rdma
    }

    /// Makes an endpoint for the worker that has given this address.
    pub(super) fn connect(&self, address: &[u8]) -> io::Result<Owned> {
        // A failure also completes every request, which is where it is heard.
        extern "C" fn on_error(_: Handle, _: Handle, _: Status) {}
        const SURVIVES_PEERS: i32 = 1;
        let fields = EndpointFields {
            mask: 0b111,
            address: address.as_ptr(),
            error_mode: SURVIVES_PEERS,
            on_error,
            argument: null_mut(),
        };
        let mut endpoint = null_mut();
        // SAFETY: the worker is locked, and the address is a member's.
        let status = unsafe { (self.ucx.ucp_ep_create)(lock(&self.handle).0, &fields, &raw mut endpoint) };
        self.ucx.check(status)?;
        self.has_endpoint.store(true, Relaxed);
        Ok(Owned(endpoint))
    }

    /// Closing an endpoint ends every request that has begun to use it, and cancelling ends a receive that has not. So no buffer is
    /// touched afterwards.
    ///
    /// # Safety
    /// All must be this worker's, and are not to be used again.
    pub(super) unsafe fn disconnect(
        &self,
        Owned(endpoint): Owned,
        receives: &[Owned],
        others: impl Iterator<Item = Owned>,
    ) {
        let at_once = RequestFields { mask: 1 << 4, flags: 1, ..Default::default() };
        let mut waited = Backoff::default();
        // SAFETY: the handles are live until here, and each request is freed once.
        unsafe {
            receives
                .iter()
                .for_each(|Owned(request)| (self.ucx.ucp_request_cancel)(lock(&self.handle).0, *request));
            let close = |_| (self.ucx.ucp_ep_close_nbx)(endpoint, &at_once);
            for mut pending in [None].into_iter().chain(receives.iter().copied().chain(others).map(Some)) {
                while matches!(self.drive(&mut pending, close), Ok(false)) && waited.waited() < CANCELLING {
                    waited.pause();
                }
                let _locked = lock(&self.handle);
                pending.into_iter().for_each(|Owned(request)| (self.ucx.ucp_request_free)(request));
            }
        }
    }

    /// [`Self::drive`] for one end of a message whose size both know.
    ///
    /// # Safety
    /// The endpoint must be this worker's, and the bytes be lent until it is complete or has been disconnected.
    pub(super) unsafe fn drive_message(
        &self,
        pending: &mut Option<Owned>,
        direction: Direction,
        (Owned(endpoint), tag): (Owned, u64),
        bytes: &Bytes,
    ) -> io::Result<bool> {
        // SAFETY: passed on.
        unsafe {
            self.drive(pending, |worker| match direction {
                Direction::Send => (self.ucx.ucp_tag_send_nbx)(
                    endpoint,
                    bytes.start,
                    bytes.len(),
                    tag,
                    &RequestFields::default(),
                ),
                Direction::Receive => (self.ucx.ucp_tag_recv_nbx)(
                    worker,
                    bytes.start,
                    bytes.len(),
                    tag,
                    u64::MAX,
                    &RequestFields::for_receive(),
                ),
            })
        }
    }

    /// Returns whether there was anything to do. `handle` is its own, under its lock.
    pub(super) fn progress(&self, handle: &Owned) -> bool {
        // SAFETY: it is live, and locked.
        let was_active =
            self.has_endpoint.load(Relaxed) && unsafe { (self.ucx.ucp_worker_progress)(handle.0) } > 0;
        if was_active {
            self.activity.store(self.activity.load(Relaxed) + 1, Relaxed);
        }
        was_active
    }

    /// Begins an operation unless it is `pending`, and returns whether it is complete.
    ///
    /// # Safety
    /// `begin` must return what an operation of this worker does, and `pending` be a request of that.
    pub(super) unsafe fn drive(
        &self,
        pending: &mut Option<Owned>,
        begin: impl FnOnce(Handle) -> Handle,
    ) -> io::Result<bool> {
        // SAFETY: `begin` and `pending` are of this worker, so UCX can give the request's status.
        unsafe { self.drive_with(pending, begin, |request| (self.ucx.ucp_request_check_status)(request)) }
    }

    /// The same, where `test` gives a request's status.
    ///
    /// # Safety
    /// As for [`Self::drive`].
    pub(super) unsafe fn drive_with(
        &self,
        pending: &mut Option<Owned>,
        begin: impl FnOnce(Handle) -> Handle,
        mut test: impl FnMut(Handle) -> Status,
    ) -> io::Result<bool> {
        let (ucx, handle) = (self.ucx, lock(&self.handle));
        self.was_used.store(true, Relaxed);
        let request = pending.take().map_or_else(|| begin(handle.0), |Owned(request)| request);
        // In place of a request, it may be a status.
        if let Ok(status @ ..=0) = Status::try_from(request.addr() as isize) {
            return ucx.check(status).map(|()| true);
        }
        let mut status = test(request);
        while status == IN_PROGRESS && self.progress(&handle) {
            status = test(request);
        }
        if status == IN_PROGRESS {
            *pending = Some(Owned(request));
            return Ok(false);
        }
        // SAFETY: the worker is locked, and the request is freed once.
        unsafe { (ucx.ucp_request_free)(request) };
        ucx.check(status).map(|()| true)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: its transports have gone.
        unsafe { (self.ucx.ucp_worker_destroy)(lock(&self.handle).0) };
    }
}

impl IdleProgress for Worker {
    /// Progress beside a call would take the event that the call sleeps for.
    fn progress_if_idle(&self) {
        if !self.was_used.swap(false, Relaxed)
            && let Ok(handle) = self.handle.try_lock()
        {
            let mut progress = || _ = self.progress(&handle);
            match &self.device {
                Some(device) => device.in_context(&mut progress),
                None => progress(),
            }
        }
    }
}
