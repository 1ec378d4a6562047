//! Allocation, registration, windows, and the release of a communicator's own memory.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Release;

use tutti::raw::Shareable;
use tutti_base::sync::lock;
use tutti_ffi::{Failure, needed};

use crate::abi::{Handle, Output};
use crate::exports;
use crate::group::{AsyncJob, Task, submit};
use crate::handle::{Comm, fresh_handle};
use crate::making::{Slot, cleared};

exports! {
    fn ncclMemAlloc(pointer: Option<&mut Output>, bytes: usize) {
        let pointer = needed(pointer, "ptr")?;
        *pointer = std::ptr::null_mut();
        if bytes > 0 {
            *pointer = Shareable::new(tutti::current_device()?, bytes)?.into_raw();
        }
        Ok(())
    }

    fn ncclMemFree(pointer: Output) {
        let unknown = || Failure::argument(format_args!("{pointer:?} is not from ncclMemAlloc, or has been freed"));
        (!pointer.is_null()).then(|| Shareable::from_raw(pointer).ok_or_else(unknown)).transpose().map(drop)
    }

    /// As in NCCL, there is no handle for no memory. Nor is there on a communicator that has failed, since PyTorch registers from within
    /// its allocator, for all communicators alike.
    fn ncclCommRegister(comm: Handle, buffer: Output, bytes: usize, handle: Option<&mut Output>) {
        let (comm, handle) = (Comm::get(comm)?, needed(handle, "handle")?);
        *handle = std::ptr::null_mut();
        if bytes > 0 && !buffer.is_null() && comm.ready()?.check().is_ok() {
            // SAFETY: NCCL's callers keep the memory until they deregister it.
            let registration = unsafe { comm.ready()?.register_local(buffer, bytes) }?;
            *handle = std::ptr::without_provenance_mut(fresh_handle());
            lock(&comm.registrations).insert(handle.addr(), registration);
        }
        Ok(())
    }

    fn ncclCommDeregister(comm: Handle, handle: Output) {
        let registration = lock(&Comm::get(comm)?.registrations).remove(&handle.addr());
        if registration.is_none() && !handle.is_null() {
            return Err(Failure::usage("the handle is not one of this communicator's registrations"));
        }
        Ok(())
    }

    fn ncclCommWindowRegister(comm: Handle, buffer: Output, bytes: usize, slot: Slot, _: c_int) {
        submit(|| {
            let comm = Comm::get(comm)?;
            let slot = cleared(slot, "win")?;
            let address = buffer.expose_provenance();
            let register = move |comm: &Comm| {
                // SAFETY: NCCL's callers keep a window's memory until they deregister it.
                let registration = unsafe { comm.working()?.register(std::ptr::with_exposed_provenance_mut(address), bytes) }?;
                comm.check_is_wanted()?;
                let window = fresh_handle();
                lock(&comm.windows).insert(window, (address, registration));
                slot.store(window, Release);
                Ok(())
            };
            Ok(Some(Task::AsyncJob(AsyncJob::new(comm, register))))
        })
    }

    fn ncclCommWindowDeregister(comm: Handle, window: Handle) {
        let comm = Comm::get(comm)?;
        (window != 0).then(|| comm.window(window)).transpose()?;
        lock(&comm.windows).remove(&window);
        Ok(())
    }

    fn ncclCommSuspend(comm: Handle, flags: c_int) {
        const MEMORY: c_int = 1;
        let suspend = |comm: &Comm| Ok(comm.working()?.suspend()?);
        submit(|| Comm::get(comm).map(|comm| (flags & MEMORY != 0).then(|| Task::AsyncJob(AsyncJob::new(comm, suspend)))))
    }

    fn ncclCommResume(comm: Handle) {
        let resume = |comm: &Comm| Ok(comm.working()?.resume()?);
        submit(|| Ok(Some(Task::AsyncJob(AsyncJob::new(Comm::get(comm)?, resume)))))
    }

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, pointer: Option<&mut Output>) {
        *needed(pointer, "outUserPtr")? = std::ptr::with_exposed_provenance_mut(Comm::get(comm)?.window(window)?);
        Ok(())
    }
}
