//! What `tutti run`, torchrun, mpirun and srun tell a process through its environment.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::UniqueId;
use super::id::token;
use crate::config::variable;
use crate::net::{Interface, resolve};
use crate::os::socket;
use crate::{Error, Result};

/// This process's place in the job that a launcher started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launched {
    /// Its rank.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// Its rank among those on its host, which usually picks its GPU. It is `rank` if the launcher does not say.
    pub local_rank: usize,
}

/// The names of one launcher's variables.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    local_rank: &'static str,
    /// A variable that differs from the size, or from 1, when the job has several hosts.
    one_host: OneHost,
    /// Together these tell one job from another on the same host.
    job: &'static [&'static str],
}

enum OneHost {
    LocalSize(&'static str),
    Hosts(&'static str),
}

/// Innermost first: torchrun may run under mpirun, and either under srun.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        local_rank: "LOCAL_RANK",
        one_host: OneHost::LocalSize("LOCAL_WORLD_SIZE"),
        job: &["MASTER_PORT", "MASTER_ADDR", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        one_host: OneHost::LocalSize("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
    },
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_rank: "MPI_LOCALRANKID",
        one_host: OneHost::LocalSize("MPI_LOCALNRANKS"),
        job: &["PMI_JOBID", "PMI_PORT"],
    },
    Launcher {
        rank: "SLURM_PROCID",
        // A batch script has SLURM_NTASKS too, but is a single process.
        size: "SLURM_STEP_NUM_TASKS",
        local_rank: "SLURM_LOCALID",
        one_host: OneHost::Hosts("SLURM_STEP_NUM_NODES"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

impl Launcher {
    /// If it does not say, ranks that were started by hand span hosts unless MASTER_ADDR is loopback.
    fn spans_hosts(&self, place: Launched) -> Result<bool> {
        let (name, expected) = match self.one_host {
            OneHost::LocalSize(name) => (name, place.size),
            OneHost::Hosts(name) => (name, 1),
        };
        let by_hand = variable::<String>("MASTER_ADDR")?.is_some_and(|host| !is_loopback(&host));
        Ok(place.size > 1
            && (is_posing()? || variable::<usize>(name)?.map_or(by_hand, |value| value != expected)))
    }
}

fn is_posing() -> Result<bool> {
    Ok(variable::<String>("TUTTI_HOST_ID")?.is_some())
}

pub(super) fn is_loopback(host: &str) -> bool {
    host.trim_matches(['[', ']'])
        .parse::<IpAddr>()
        .map_or(host.eq_ignore_ascii_case("localhost"), |ip| ip.is_loopback())
}

/// The host where the ranks of a launcher meet.
fn first_host() -> Result<Option<String>> {
    let of_slurm = variable::<String>("SLURM_STEP_NODELIST")?.map(|list| first_of(&list));
    Ok(variable("MASTER_ADDR")?.or(of_slurm).or(is_posing()?.then(|| "127.0.0.1".to_owned())))
}

/// The first name in one of Slurm's lists, such as `rack[2-3]-n[07,09],login`.
fn first_of(list: &str) -> String {
    let (start, rest) = list.split_at(list.find([',', '[']).unwrap_or(list.len()));
    match rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((numbers, rest)) => {
            format!("{start}{}{}", numbers.split([',', '-']).next().unwrap_or(""), first_of(rest))
        }
        None => start.to_owned(),
    }
}

/// The address by which other hosts reach this one, if anything says that there are any.
pub(super) fn own_address() -> Result<Option<IpAddr>> {
    let spans_hosts =
        detect().and_then(|found| found.map_or(Ok(false), |(launcher, place)| launcher.spans_hosts(place)));
    if !(spans_hosts.unwrap_or(false) || is_posing()? || variable::<String>("TUTTI_INTERFACE")?.is_some()) {
        return Ok(None);
    }
    // A name that is loopback only here says nothing about how others get here.
    let toward = |host: String| {
        resolve(&host, 1).map(|at| Some(at).filter(|at| !at.ip().is_loopback() || is_loopback(&host)))
    };
    Ok(Some(Interface::choose(first_host()?.map_or(Ok(None), toward)?)?.ip))
}

fn detect() -> Result<Option<(&'static Launcher, Launched)>> {
    for launcher in &LAUNCHERS {
        let Some(size) = variable(launcher.size)? else { continue };
        let Some(rank) = variable(launcher.rank)? else { continue };
        if rank >= size {
            return Err(Error::argument(format!(
                "{}={rank} must be below {}={size}",
                launcher.rank, launcher.size
            )));
        }
        return Ok(Some((
            launcher,
            Launched { rank, size, local_rank: variable(launcher.local_rank)?.unwrap_or(rank) },
        )));
    }
    Ok(None)
}

/// This process's place in its job, or `None` if no launcher started it.
pub fn launched() -> Result<Option<Launched>> {
    Ok(detect()?.map(|(_, place)| place))
}

/// The id of this job's next communicator, and this process's place in it.
///
/// Nothing binds MASTER_PORT, since torchrun's own store is there. Ranks on several hosts meet at the next port.
pub(crate) fn from_launcher() -> Result<(UniqueId, Launched)> {
    static MADE: AtomicU64 = AtomicU64::new(0);
    let (launcher, place) = detect()?.ok_or_else(|| {
        Error::usage(
            "no launcher's variables are set; start this program with `tutti run -n N --`, torchrun, mpirun or srun, \
             or set RANK, WORLD_SIZE and MASTER_PORT",
        )
    })?;
    let mut job: Vec<String> = launcher.job.iter().filter_map(|name| variable(name).ok().flatten()).collect();
    if launcher.spans_hosts(place)? {
        let host = first_host()?.ok_or_else(|| {
            Error::usage(
                "this job spans several hosts; give all its ranks the name of one of those in MASTER_ADDR",
            )
        })?;
        // Hosts may know the first by different names.
        job.retain(|part| *part != host);
        let port = match (variable::<NonZeroU16>("TUTTI_PORT")?, variable::<u16>("MASTER_PORT")?) {
            (Some(port), _) => port.get(),
            (None, Some(master)) => master.checked_add(1).unwrap_or(u16::MAX - 1),
            // Jobs that share a host should not share a port.
            (None, None) => {
                20_000
                    + u16::from_le_bytes(bytemuck::pod_read_unaligned(
                        &UniqueId::derive(&job.concat(), "").secret()[..2],
                    )) % 9000
            }
        };
        return Ok((
            UniqueId::of_job_at(&host, port, &format!("{}\0{}", job.join("\0"), MADE.fetch_add(1, Relaxed)))?,
            place,
        ));
    }
    if job.is_empty() && launcher.rank == "PMI_RANK" {
        job.extend(hydra_proxy());
    }
    if job.is_empty() && token()?.is_empty() && place.size > 1 {
        let name = launcher.job[0];
        return Err(Error::usage(format!(
            "nothing names this job; give all its ranks the same {name} or TUTTI_TOKEN"
        )));
    }
    Ok((UniqueId::named(&format!("{}\0{}", job.join("\0"), MADE.fetch_add(1, Relaxed)))?, place))
}

/// MPICH's mpirun puts no job id in the environment, but all its ranks have a socket to the same proxy process.
fn hydra_proxy() -> Option<String> {
    Some(format!("hydra {}", socket::peer_of(variable("PMI_FD").ok()??)?.pid))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_of_a_slurm_list_is_found() {
        for (list, first) in [
            ("a", "a"),
            ("a,b[1-2]", "a"),
            ("n[07-12,15]", "n07"),
            ("r[2-3]-n[7,9]x,login", "r2-n7x"),
            ("n[", "n"),
        ] {
            assert_eq!(super::first_of(list), first);
        }
    }
}
