//! What a caller can ask, of the library and of a communicator.

use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};
use tutti::Communicator;
use tutti_base::sync::lock;
use tutti_ffi::{Failure, Outcome, needed};

use crate::abi::{Handle, Header, Team, VERSION};
use crate::exports;
use crate::handle::{Comm, inspect};
use crate::status::warn_once;
use crate::status::{self, Code};

fn tell<T>(comm: Handle, place: Option<&mut T>, answer: impl FnOnce(&Communicator) -> Outcome<T>) -> Outcome {
    let comm = Comm::get(comm)?;
    let place = needed(place, "the result")?;
    answer(comm.ready()?).map(|answer| *place = answer)
}

fn device(comm: &Communicator) -> c_int {
    comm.device().unwrap_or(0) as c_int
}

/// The fields of `ncclCommProperties_t` that follow its header, as far as any is set.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Properties {
    rank: c_int,
    ranks: c_int,
    cuda_device: c_int,
    nvml_device: c_int,
    device_api_and_multimem: c_int,
    gin_type: c_int,
    lsa_teams: c_int,
    host_rma: c_int,
    railed_gin_type: c_int,
    padding: c_int,
    hash: u64,
}

impl Properties {
    fn of(comm: &Communicator) -> Self {
        let ranks = comm.size() as c_int;
        let cuda_device = device(comm);
        let nvml_device =
            tutti::raw::nvml_index(cuda_device as usize).map_or(cuda_device, |index| index as c_int);
        Self {
            rank: comm.rank() as c_int,
            ranks,
            cuda_device,
            nvml_device,
            lsa_teams: ranks,
            hash: comm.hash(),
            ..Self::zeroed()
        }
    }
}

fn world(comm: Handle) -> Team {
    inspect(comm, |comm| Team { size: comm.size() as c_int, rank: comm.rank() as c_int, stride: 1 })
        .unwrap_or_default()
}

exports! {
    fn ncclGetVersion(version: Option<&mut c_int>) {
        needed(version, "version").map(|version| *version = VERSION[0] * 10_000 + VERSION[1] * 100 + VERSION[2])
    }

    fn ncclCommCount(comm: Handle, count: Option<&mut c_int>) {
        tell(comm, count, |comm| Ok(comm.size() as c_int))
    }

    fn ncclCommUserRank(comm: Handle, rank: Option<&mut c_int>) {
        tell(comm, rank, |comm| Ok(comm.rank() as c_int))
    }

    fn ncclCommCuDevice(comm: Handle, ordinal: Option<&mut c_int>) {
        tell(comm, ordinal, |comm| Ok(device(comm)))
    }

    fn ncclCommGetAsyncError(comm: Handle, state: Option<&mut c_int>) {
        let comm = Comm::get(comm)?;
        let state = needed(state, "asyncError")?;
        let is_busy = comm.async_jobs.load(SeqCst) > 0 && !comm.blocks;
        let outcome = match (is_busy, lock(&comm.failure).clone(), if comm.is_ready.load(SeqCst) { comm.inner.get() } else { None }) {
            (false, Some(failure), _) => Err(failure),
            (false, None, Some(_)) if comm.is_stopped.load(SeqCst) => Ok(()),
            (false, None, Some(inner)) => inner.check().inspect_err(|error| warn_once(&comm.has_warned, error)).map_err(Failure::from),
            _ => Err(Failure::InProgress),
        };
        *state = outcome.map_or_else(|failure| crate::status::publish(failure, "a communicator"), |()| Code::Success) as c_int;
        Ok(())
    }

    fn ncclCommMemStats(comm: Handle, statistic: c_int, value: Option<&mut u64>) {
        tell(comm, value, |comm| match (statistic, comm.gpu_memory()) {
            (0, memory) => Ok(memory.suspendable as u64),
            (1, memory) => Ok(memory.is_suspended.into()),
            (2, memory) => Ok(memory.persistent as u64),
            (3, memory) => Ok((memory.suspendable + memory.persistent) as u64),
            _ => Err(Failure::argument(format_args!("{statistic} is not a statistic"))),
        })
    }

    /// The caller's struct may be shorter or longer than ours. All further capabilities are false.
    fn ncclCommQueryProperties(comm: Handle, properties: *mut Header) {
        // SAFETY: it is null, or opens with a header.
        let header = *needed(unsafe { properties.as_ref() }, "props")?;
        header.check("props")?;
        let known = Properties::of(Comm::get(comm)?.ready()?);
        // SAFETY: the struct has as many bytes as its header says.
        let rest = unsafe { std::slice::from_raw_parts_mut(properties.add(1).cast(), header.size - size_of::<Header>()) };
        rest.iter_mut().zip(bytemuck::bytes_of(&known).iter().copied().chain(std::iter::repeat(0))).for_each(|(byte, value)| *byte = value);
        Ok(())
    }
}

// Teams describe the device API, under which no rank reaches another's memory: each is a team of its own.
exports! {
    fn ncclGetErrorString(code: c_int) -> *const c_char { status::describe(code).as_ptr() }
    fn ncclGetLastError(_: Handle) -> *const c_char { tutti_ffi::last_error() }

    fn ncclTeamWorld(comm: Handle) -> Team { world(comm) }
    fn ncclTeamRail(comm: Handle) -> Team { world(comm) }
    fn ncclTeamLsa(_: Handle) -> Team { Team { size: 1, rank: 0, stride: 1 } }
    fn ncclTeamCft(_: Handle, _: c_int) -> Team { Team::default() }
    fn ncclTeamCftMultimem(_: Handle) -> Team { Team::default() }
    fn ncclTeamRankToLsa(_: Handle, team: Team, rank: c_int) -> c_int { rank.wrapping_sub(team.rank).wrapping_mul(team.stride) }
    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
        world(comm).rank.wrapping_add(rank.wrapping_sub(team.rank).wrapping_mul(team.stride))
    }
}
