//! Making, asking and freeing communicators. A `tutti_comm` is a [`Communicator`] in an `Arc`, so that Python can share it.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use tutti::{Communicator, Config, UniqueId};
use tutti_ffi::{Failure, Outcome, natural, needed};

use crate::submit::{Comm, list, list_mut};

type Made<'a> = Option<&'a mut *const Communicator>;

fn seconds(timeout: f64) -> Outcome<Option<Duration>> {
    match timeout {
        0.0 => Ok(None),
        0.0.. => Ok(Some(Duration::try_from_secs_f64(timeout).unwrap_or(Duration::MAX))),
        _ => Err(Failure::argument(format_args!("`timeout` is {timeout}, but must not be negative"))),
    }
}

fn config(timeout: f64) -> Outcome<Config> {
    Ok(seconds(timeout)?.map_or(Config::new(), |timeout| Config::new().timeout(timeout)))
}

/// Leaves null, unless `make` gives a communicator.
fn hand_over(made: Made<'_>, make: impl FnOnce() -> Outcome<Option<Communicator>>) -> Outcome {
    let made = needed(made, "the place for the new communicator")?;
    *made = std::ptr::null();
    make()?.into_iter().for_each(|comm| *made = Arc::into_raw(Arc::new(comm)));
    Ok(())
}

c_functions! {
    fn tutti_comm_from_env(timeout: f64, made: Made<'_>) {
        hand_over(made, || Ok(Some(config(timeout)?.from_env()?)))
    }

    fn tutti_get_unique_id(id: Option<&mut [u8; 128]>) {
        *needed(id, "id")? = UniqueId::new()?.to_bytes();
        Ok(())
    }

    fn tutti_comm_join(id: Option<&[u8; 128]>, rank: c_int, size: c_int, timeout: f64, made: Made<'_>) {
        hand_over(made, || {
            let id = UniqueId::from_bytes(*needed(id, "id")?)?;
            Ok(Some(config(timeout)?.join(&id, natural(rank, "rank")?, natural(size, "size")?)?))
        })
    }

    fn tutti_comm_local(size: c_int, timeout: f64, comms: *mut *const Communicator) {
        let comms = list_mut(comms, natural(size, "size")?, "comms")?;
        let made = config(timeout)?.local(comms.len())?;
        comms.iter_mut().zip(made).for_each(|(place, comm)| *place = Arc::into_raw(Arc::new(comm)));
        Ok(())
    }

    fn tutti_comm_split(comm: Comm<'_>, color: c_int, key: c_int, made: Made<'_>) {
        let color = (color != -1).then(|| natural(color, "color")).transpose()?;
        hand_over(made, || Ok(needed(comm, "comm")?.split(color.map(|color| color as u64), key.into())?))
    }

    fn tutti_comm_duplicate(comm: Comm<'_>, made: Made<'_>) {
        hand_over(made, || Ok(Some(needed(comm, "comm")?.duplicate()?)))
    }

    fn tutti_comm_shrink(comm: Comm<'_>, without: *const c_int, count: c_int, made: Made<'_>) {
        let without = list(without, natural(count, "count")?, "without")?;
        let ranks = without.iter().map(|rank| natural(*rank, "without")).collect::<Outcome<Vec<_>>>()?;
        hand_over(made, || Ok(Some(needed(comm, "comm")?.shrink_without(&ranks)?)))
    }

    fn tutti_comm_attach(comm: Comm<'_>, device: c_int) {
        Ok(needed(comm, "comm")?.attach(natural(device, "device")?)?)
    }

    fn tutti_comm_set_timeout(comm: Comm<'_>, timeout: f64) {
        Ok(needed(comm, "comm")?.set_timeout(seconds(timeout)?)?)
    }

    fn tutti_comm_check(comm: Comm<'_>) {
        Ok(needed(comm, "comm")?.check()?)
    }

    fn tutti_comm_synchronize(comm: Comm<'_>) {
        Ok(needed(comm, "comm")?.synchronize()?)
    }

    fn tutti_comm_abort(comm: Comm<'_>) {
        needed(comm, "comm").map(Communicator::abort)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tutti_comm_destroy(comm: *const Communicator) {
    // SAFETY: it is one of ours, which the caller gives up once.
    let comm = (!comm.is_null()).then(|| unsafe { Arc::from_raw(comm) });
    crate::error::report(|| {
        drop(comm);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn tutti_comm_rank(comm: Comm<'_>) -> c_int {
    comm.map_or(-1, |comm| comm.rank() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn tutti_comm_size(comm: Comm<'_>) -> c_int {
    comm.map_or(-1, |comm| comm.size() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn tutti_comm_parent_rank(comm: Comm<'_>, rank: c_int) -> c_int {
    comm.zip(rank.try_into().ok())
        .and_then(|(comm, rank)| comm.parent_rank(rank))
        .map_or(-1, |rank| rank as c_int)
}
