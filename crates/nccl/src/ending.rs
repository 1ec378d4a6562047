//! The ways to end a communicator. None waits for a peer to end its own.

use std::ffi::c_int;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use tutti::Communicator;
use tutti_base::sync::lock;
use tutti_ffi::Failure;

use crate::abi::Handle;
use crate::exports;
use crate::group::{AsyncJob, Task, submit};
use crate::handle::Comm;
use crate::status::warn_once;
use std::sync::atomic::AtomicBool;

/// Drops a communicator, unless a graph has its calls: a replay may be queued, and must still work. Such ones are
/// kept until a later drop finds their graphs gone.
fn let_go(comm: Arc<Comm>) {
    static KEPT: Mutex<Vec<Arc<Comm>>> = Mutex::new(Vec::new());
    let mut kept = lock(&KEPT);
    kept.push(comm);
    let is_needed = |comm: &Comm| {
        !comm.is_stopped.load(SeqCst) && comm.inner.get().is_some_and(Communicator::is_in_graphs)
    };
    let free: Vec<_> = kept.extract_if(.., |comm| !is_needed(comm)).collect();
    // A drop waits for its rank's calls, so the lock goes first.
    drop((kept, free));
}

exports! {
    fn ncclCommFinalize(comm: Handle) {
        let flush = |comm: &Comm| Ok(comm.working()?.synchronize()?);
        submit(|| (comm != 0).then(|| Ok(Task::AsyncJob(AsyncJob::new(Comm::get(comm)?, flush)))).transpose())
    }

    /// Calls in an open group hold the communicator until they are launched.
    fn ncclCommDestroy(comm: Handle) {
        let Some(comm) = (comm != 0).then(|| Comm::take(comm)).transpose()? else { return Ok(()) };
        let is_known = AtomicBool::new(comm.has_warned.load(SeqCst) || comm.is_stopped.load(SeqCst));
        let health = comm.inner.get().map(Communicator::health);
        let_go(comm);
        // A program that does not finalize would never hear that its last call failed.
        health.and_then(|health| health.check().err()).inspect(|error| warn_once(&is_known, error));
        Ok(())
    }

    fn ncclCommAbort(comm: Handle) {
        let Some(comm) = (comm != 0).then(|| Comm::take(comm)).transpose()? else { return Ok(()) };
        comm.is_aborted.store(true, SeqCst);
        if !comm.stop() {
            // Its calls may be queued behind those of a communicator that the caller is about to abort.
            let _ = std::thread::Builder::new().name("tutti-nccl".to_owned()).spawn(move || drop(comm));
        }
        Ok(())
    }

    fn ncclCommRevoke(comm: Handle, flags: c_int) {
        if flags != 0 {
            return Err(Failure::argument(format_args!("{flags} are not flags of a revocation")));
        }
        (comm != 0).then(|| Comm::get(comm).map(|comm| comm.stop())).transpose().map(drop)
    }
}
