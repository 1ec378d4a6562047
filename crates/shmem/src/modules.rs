//! Device code: filling in each module's `tutti_shmem_state`, and launching kernels that wait.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tutti::raw::{Access, KernelLaunch, Queue};
use tutti_base::op::Ptr;
use tutti_base::sync::lock;
use tutti_ffi::{Failure, Outcome, needed};
use tutti_hal::Module;

use crate::exports;
use crate::job::{OnGpu, current, job, with_gpu};
use crate::status::Code;
use crate::teams::Teams;

type Locate = extern "C" fn() -> *mut c_void;

/// The files of the program that have device code, and whether each has been filled for this job.
static ENROLLED: Mutex<Vec<(Locate, bool)>> = Mutex::new(Vec::new());
static HAS_NEWCOMERS: AtomicBool = AtomicBool::new(false);

fn fill(gpu: &OnGpu, state: *mut c_void) -> Outcome {
    let get = Access::get(state, gpu.teams.state(), Teams::STATE_BYTES, 1, gpu.heap.pe());
    // SAFETY: the variable has that size, and the get is complete when it returns.
    Ok(unsafe { gpu.heap.submit(&[get], Queue::Host) }?)
}

/// A lazy load waits for the running kernels, and meanwhile other hosts reach this PE only by a slow and costly way.
fn load_kernels(gpu: &OnGpu, module: &Module<'_>) -> Outcome {
    if gpu.heap.node().size() < gpu.heap.world().size() { Ok(module.load_kernels()?) } else { Ok(()) }
}

#[inline]
pub(crate) fn fill_enrolled(gpu: &OnGpu) -> Outcome {
    if !HAS_NEWCOMERS.load(Relaxed) {
        return Ok(());
    }
    let mut enrolled = lock(&ENROLLED);
    for (locate, is_filled) in enrolled.iter_mut().filter(|(_, is_filled)| !is_filled) {
        // A file whose kernels do not load on this GPU has no address, and can launch none either.
        *is_filled = Some(gpu.in_context(|| Ok(locate()))?)
            .filter(|state| !state.is_null())
            .map(|state| fill(gpu, state))
            .transpose()?
            .is_some();
    }
    HAS_NEWCOMERS.store(false, Relaxed);
    Ok(())
}

pub(crate) fn forget_fills() {
    lock(&ENROLLED).iter_mut().for_each(|(_, is_filled)| *is_filled = false);
    HAS_NEWCOMERS.store(true, Relaxed);
}

fn bytes(shared_bytes: usize) -> u32 {
    shared_bytes.try_into().unwrap_or(u32::MAX)
}

exports! {
    fn tutti_shmem_enrol(locate: Locate) -> Code {
        lock(&ENROLLED).push((locate, false));
        HAS_NEWCOMERS.store(true, Relaxed);
        // A library that is loaded late may launch at once. If CUDA does not know its code yet, the next call fills it.
        let filled = current().and_then(|job| job.gpu().map(fill_enrolled));
        HAS_NEWCOMERS.store(true, Relaxed);
        filled.unwrap_or(Ok(()))
    }

    fn tutti_shmem_withdraw(locate: Locate) -> Code {
        lock(&ENROLLED).retain(|(other, _)| !std::ptr::fn_addr_eq(*other, locate));
        Ok(())
    }

    fn tutti_shmem_fill_module(module: *mut c_void, is_library: c_int) -> Code {
        with_gpu(|gpu| {
            let foreign = || Failure::argument("the module was not built with this Tutti's nvshmem.h, or is not loaded on the PE's GPU");
            // SAFETY: the header says which kind of handle its caller has passed.
            let module = unsafe {
                if is_library == 0 { Module::from_raw(gpu.device()?, module) } else { Module::of_library(gpu.device()?, module).map_err(|_| foreign())? }
            };
            let Ok((state, Teams::STATE_BYTES)) = module.global(c"tutti_shmem_state") else { return Err(foreign()) };
            load_kernels(gpu, &module)?;
            fill(gpu, std::ptr::without_provenance_mut(state.addr()))
        })
    }

    /// A file's `locate` calls this, so it must not fill any.
    fn tutti_shmem_load_kernels(one_of_them: *mut c_void) -> Code {
        let job = job()?;
        let Some(gpu) = job.gpu() else { return Ok(()) };
        // SAFETY: the header passes a kernel.
        load_kernels(gpu, &unsafe { Module::of_kernel(gpu.device()?, one_of_them) }?)
    }

    fn tutti_shmem_launch(function: *mut c_void, grid: &[c_uint; 3], block: &[c_uint; 3], arguments: *const *const c_void, shared_bytes: usize, stream: *mut c_void) -> Code {
        let mut launch = KernelLaunch::new(function, *grid, *block, arguments);
        launch.shared_bytes = bytes(shared_bytes);
        // SAFETY: NVSHMEM asks the program for a loaded kernel, its own arguments and a live stream.
        with_gpu(|gpu| Ok(unsafe { gpu.heap.launch(&launch, stream) }?))
    }

    fn tutti_shmem_resident_blocks(function: *mut c_void, threads: c_uint, shared_bytes: usize, blocks: Option<&mut c_int>) -> Code {
        // SAFETY: NVSHMEM asks the program for a loaded kernel.
        let most = with_gpu(|gpu| Ok(unsafe { gpu.heap.resident_blocks(function, threads, bytes(shared_bytes)) }?))?;
        // A signal from the host needs room too.
        needed(blocks, "grid size").map(|blocks| *blocks = (most - u64::from(most > 1)) as c_int)
    }
}
