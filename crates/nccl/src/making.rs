//! The ways to make a communicator.

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Release, Ordering::SeqCst};

use tutti::{Communicator, UniqueId};
use tutti_ffi::{Failure, Outcome, natural, needed};

use crate::abi::{self, Config, Handle, Id};
use crate::environment::{Options, shared_id, start_logging};
use crate::exports;
use crate::group::{AsyncJob, Task, is_in_group, submit};
use crate::handle::Comm;
use tutti_base::sync::lock;

const NO_COLOUR: c_int = -1;
const SHRINK_ABORT: c_int = 1;

/// A caller's place for a handle. An async job may fill it while the caller polls it, so it must outlast that.
pub(crate) type Slot = Option<&'static AtomicUsize>;

pub(crate) fn cleared(slot: Slot, name: &str) -> Outcome<&'static AtomicUsize> {
    needed(slot, name).inspect(|slot| slot.store(0, Release))
}

/// Joins a job with the calling thread's GPU. The handle is there at once, to poll or to abort.
///
/// # Safety
/// `config` must be null, or an `ncclConfig_t`.
unsafe fn join(
    slot: Slot,
    size: c_int,
    id: impl FnOnce() -> Outcome<UniqueId>,
    rank: c_int,
    config: *const Config,
) -> Outcome {
    submit(|| {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        let (slot, options) = (cleared(slot, "comm")?, unsafe { Options::read(config) }?);
        let rank = natural(rank, "rank")?;
        let size = natural(size, "nranks")?;
        let id = id()?;
        if rank >= size {
            return Err(Failure::argument(format_args!(
                "rank {rank} is not in a job of {size}; ranks count from 0"
            )));
        }
        // A rank that has no GPU still comes, to tell the others.
        let (device, (handle, comm)) =
            (tutti::current_device().unwrap_or(0), Comm::enter(None, options.blocks.unwrap_or(true)));
        slot.store(handle, Release);
        let make = move |comm: &Comm| {
            let joined = options.config.join_unless(&id, rank, size, || comm.is_stopped.load(SeqCst))?;
            let inner = comm.inner.get_or_init(|| joined);
            if comm.is_stopped.load(SeqCst) {
                inner.abort();
            }
            inner.attach(device).map(|()| comm.is_ready.store(true, SeqCst))
        };
        let work = move |comm: &Comm| {
            make(comm).map_err(Failure::from).inspect_err(|_| {
                // Only a caller who polls has a use for the handle now.
                if comm.blocks && Comm::take(handle).is_ok() {
                    slot.store(0, Release);
                }
            })
        };
        Ok(Some(Task::AsyncJob(AsyncJob::new(comm, work))))
    })
}

/// Makes a communicator from a parent, which is in progress meanwhile.
///
/// # Safety
/// As for [`join`].
unsafe fn derive<Make>(
    parent: Handle,
    slot: Slot,
    config: *const Config,
    make: impl FnOnce(&Comm) -> Outcome<Make>,
) -> Outcome
where
    Make: FnOnce(&tutti::Config, &Comm) -> Outcome<Option<Communicator>> + Send + 'static,
{
    submit(|| {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        let (slot, options, parent) =
            (cleared(slot, "newcomm")?, unsafe { Options::read(config) }?, Comm::get(parent)?);
        let make = make(&parent)?;
        let work = move |parent: &Comm| {
            let enter = |child| Comm::enter(Some(child), options.blocks.unwrap_or(parent.blocks)).0;
            let child = make(&options.config, parent)?;
            parent.check_is_wanted().map(|()| slot.store(child.map_or(0, enter), Release))
        };
        Ok(Some(Task::AsyncJob(AsyncJob::new(parent, work))))
    })
}

fn given(id: Id) -> impl FnOnce() -> Outcome<UniqueId> {
    move || shared_id()?.map_or_else(|| id.read(), Ok)
}

exports! {
    fn ncclGetUniqueId(id: Option<&mut Id>) {
        start_logging();
        *needed(id, "uniqueId")? = Id(shared_id()?.map_or_else(UniqueId::new, Ok)?.to_bytes());
        Ok(())
    }

    fn ncclCommGetUniqueId(comm: Handle, id: Option<&mut Id>) {
        let (comm, id) = (Comm::get(comm)?, needed(id, "uniqueId")?);
        *id = Id(lock(&comm.id_to_grow).insert(UniqueId::new()?).to_bytes());
        Ok(())
    }

    fn ncclCommInitRank(slot: Slot, size: c_int, id: Id, rank: c_int) {
        // SAFETY: there is no config.
        unsafe { join(slot, size, given(id), rank, std::ptr::null()) }
    }

    fn ncclCommInitRankConfig(slot: Slot, size: c_int, id: Id, rank: c_int, config: *const Config) {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        unsafe { join(slot, size, given(id), rank, config) }
    }

    /// One meeting serves a whole job, so only the first id is used.
    fn ncclCommInitRankScalable(slot: Slot, size: c_int, rank: c_int, count: c_int, ids: Option<&Id>, config: *const Config) {
        let first = || match ids {
            Some(first) if count > 0 => Ok(first),
            _ => Err(Failure::argument("there must be at least one id")),
        };
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        unsafe { join(slot, size, || given(*first()?)(), rank, config) }
    }

    fn ncclCommInitAll(slots: *const AtomicUsize, size: c_int, devices: *const c_int) {
        let size = natural(size, "ndev")?;
        // SAFETY: each list is null, or has an item for each rank.
        let (slots, devices, options) = unsafe {
            let devices = if devices.is_null() { (0..size).collect() } else { abi::numbers(devices, size, "devlist")? };
            (abi::list(slots, size, "comms")?, devices, Options::read(std::ptr::null())?)
        };
        for (slot, comm) in slots.iter().zip(options.config.on_devices(&devices)?) {
            slot.store(Comm::enter(Some(comm), options.blocks.unwrap_or(true)).0, Release);
        }
        Ok(())
    }

    fn ncclCommSplit(parent: Handle, colour: c_int, key: c_int, slot: Slot, config: *const Config) {
        let colour = (colour != NO_COLOUR).then_some(colour as u64);
        let split = move |config: &tutti::Config, parent: &Comm| {
            if !parent.is_stopped.load(SeqCst) {
                return Ok(config.split(parent.ready()?, colour, key.into())?);
            }
            // A revoked one may have failed, and then only a shrink can gather its ranks.
            let gathered = parent.ready()?.shrink()?;
            Ok(parent.guarding(&gathered, || config.split(&gathered, colour, key.into()))?)
        };
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        unsafe { derive(parent, slot, config, |_| Ok(split)) }
    }

    fn ncclCommShrink(parent: Handle, excluded: *const c_int, count: c_int, slot: Slot, config: *const Config, flags: c_int) {
        let prepare = |parent: &Comm| {
            // SAFETY: the list is null, or has so many items.
            let excluded = unsafe { abi::numbers(excluded, natural(count, "excludeRanksCount")?, "excludeRanksList") }?;
            if excluded.contains(&parent.ready()?.rank()) {
                return Err(Failure::argument("a rank that is excluded must not call this"));
            }
            // A caller that goes on meanwhile may wait for its stream, and another thread's async job would hold this one up.
            let stops_later = flags & SHRINK_ABORT != 0 && parent.blocks && !is_in_group() && parent.async_jobs.load(SeqCst) == 0;
            if flags & SHRINK_ABORT != 0 && !stops_later {
                parent.stop();
            }
            Ok(move |config: &tutti::Config, parent: &Comm| {
                if stops_later {
                    return parent.shrink_and_stop(config, &excluded).map(Some);
                }
                Ok(Some(config.shrink_without(parent.ready()?, &excluded)?))
            })
        };
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        unsafe { derive(parent, slot, config, prepare) }
    }

    fn ncclCommGrow(parent: Handle, size: c_int, id: Option<&Id>, rank: c_int, slot: Slot, config: *const Config) {
        let prepare = |parent: &Comm| {
            let size = natural(size, "nRanks")?;
            let id = id.map(|id| id.read()).transpose()?.or(lock(&parent.id_to_grow).take());
            Ok(move |config: &tutti::Config, parent: &Comm| {
                let inner = parent.working()?;
                let grown = config.grow(inner, id.as_ref(), size)?;
                parent.guarding(&grown, || grown.attach(inner.device().unwrap_or(0)))?;
                Ok(Some(grown))
            })
        };
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        unsafe {
            match parent {
                0 => join(slot, size, || needed(id, "uniqueId")?.read(), rank, config),
                _ => derive(parent, slot, config, prepare),
            }
        }
    }
}
