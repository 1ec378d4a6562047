//! What `tutti status` shows of other processes' communicators.
//!
//! It opens their shared memory through `/proc`, and looks at a copy of the status blocks. So it needs nothing of the job, which
//! may be stopped, and cannot disturb it.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

use tutti_base::error::Doing;
use tutti_base::os::files::entries;
use tutti_base::os::{memory, process};
use tutti_base::{Error, Result};
use tutti_plan::MAX_RANKS;

use super::{AbortFlag, Control, MemberList, RankStatus};

/// Tells the memory of a communicator from other memory of Tutti's.
const MAGIC: u32 = u32::from_be_bytes(*b"Tutt");
/// It changes with the status blocks, and so between most versions.
const FORMAT: u32 = size_of::<RankStatus>() as u32;

/// What an outsider must know to read the status blocks. Each rank writes the same.
#[repr(C)]
pub(super) struct Listing {
    magic: AtomicU32,
    format: AtomicU32,
    local_size: AtomicU32,
    size: AtomicU32,
}

/// One rank's part of that.
#[repr(C)]
pub(super) struct Entry {
    name: AtomicU32,
    leader: AtomicU32,
    /// Across hosts, only the rank's control service knows whom it waits for. It keeps that here, as text that ends with a zero.
    wait: [AtomicU8; 248],
}

/// A communicator that has ranks on this host.
pub struct RunningCommunicator {
    /// Its ranks on all hosts.
    pub size: usize,
    pub ranks: Vec<RunningRank>,
    pub failure: Option<Error>,
    /// Lines of text, each of which starts with its line break.
    pub last_calls: String,
}

pub struct RunningRank {
    pub rank: usize,
    /// Its id, unless it has ended or has let go of the communicator.
    pub process: Option<u32>,
    /// What it does, such as "waits in call 3 for rank 1, alive but late".
    pub state: String,
}

impl Control {
    /// Lists the node group, as part of a communicator of `size` ranks.
    pub fn publish(&self, size: usize) {
        for (rank, status) in self.statuses().iter().enumerate() {
            status.entry.name.store(self.name(rank) as u32, Relaxed);
            status.entry.leader.store(self.member_list.leader_of(rank) as u32, Relaxed);
        }
        let listing = &self.abort_flag().listing;
        listing.format.store(FORMAT, Relaxed);
        listing.local_size.store(self.member_list.size() as u32, Relaxed);
        listing.size.store(size as u32, Relaxed);
        listing.magic.store(MAGIC, Release);
    }

    pub(crate) fn publish_wait(&self, rank: usize, story: Option<String>) {
        let story = story.unwrap_or_default();
        let letters = self.statuses()[rank].entry.wait.iter().zip(story.bytes().chain([0]));
        letters.for_each(|(place, letter)| place.store(letter, Relaxed));
    }

    fn describe(&self, rank: usize, process: Option<u32>) -> String {
        let letters = self.statuses()[rank].entry.wait.iter().map(|letter| letter.load(Acquire));
        let published = String::from_iter(letters.take_while(|letter| *letter != 0).map(char::from));
        let stories = match self.spans_hosts() {
            true => Vec::from_iter(Some(published).filter(|story| !story.is_empty())),
            false => self.waits_of(rank).map(|wait| self.story(wait)).collect(),
        };
        match process {
            _ if self.is_gone(rank) && !self.has_died(rank) => "has dropped its communicator".to_owned(),
            None => "has died".to_owned(),
            Some(process) if is_stopped(process) => "is stopped, by a signal or a debugger".to_owned(),
            Some(_) if stories.is_empty() => "waits for no rank".to_owned(),
            Some(_) => format!("waits in {}", stories.join("; and in ")),
        }
    }
}

fn is_stopped(process: u32) -> bool {
    let stat = fs::read(format!("/proc/{process}/stat")).unwrap_or_default();
    // The state follows the program's name, which is in brackets.
    matches!(stat.rsplit(|byte| *byte == b')').next(), Some([b' ', b'T' | b't', ..]))
}

/// This user's, on this host. One that cannot be read is an error in its place.
pub fn running_communicators() -> Result<Vec<Result<RunningCommunicator>>> {
    let (user, own) =
        (rustix::process::geteuid().as_raw(), fs::canonicalize("/proc/self").doing("read /proc")?);
    let is_users = |folder: &PathBuf| {
        // Closing a descriptor of its own memory would cost this process its locks.
        fs::symlink_metadata(folder).is_ok_and(|about| about.is_dir() && about.uid() == user)
            && *folder != own
    };
    let is_ours = |descriptor: &PathBuf| {
        fs::read_link(descriptor).is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:tutti"))
    };
    let descriptors =
        entries(Path::new("/proc")).filter(is_users).flat_map(|folder| entries(&folder.join("fd")));
    let mut seen = BTreeSet::new();
    let files = descriptors.filter(is_ours).filter_map(|descriptor| File::open(descriptor).ok());
    let files = files.filter(|file| file.metadata().is_ok_and(|about| seen.insert(about.ino())));
    Ok(files.filter_map(|file| read(&file).transpose()).collect())
}

fn words<const N: usize>(file: &File, at: usize) -> Option<[usize; N]> {
    let mut words = [0u32; N];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut words), at as u64).ok()?;
    Some(words.map(|word| word as usize))
}

/// Nothing, if the memory is not that of a communicator with a living rank.
fn read(file: &File) -> Result<Option<RunningCommunicator>> {
    let listing = words::<4>(file, std::mem::offset_of!(AbortFlag, listing));
    let Some([_, format, local_size, size]) = listing.filter(|[magic, ..]| *magic == MAGIC as usize) else {
        return Ok(None);
    };
    let foreign =
        || Error::usage("a job runs another version of Tutti; use the `tutti status` of that version");
    let entry = |rank| {
        let at =
            Control::STATUSES_AT + rank * size_of::<RankStatus>() + std::mem::offset_of!(RankStatus, entry);
        words(file, at).map(|[name, leader]| (name, leader))
    };
    let is_readable = format == FORMAT as usize && (1..=MAX_RANKS).contains(&local_size);
    let entries = is_readable.then(|| (0..local_size).map(entry).collect::<Option<_>>());
    let (names, leaders): (Vec<_>, Vec<_>) = entries.flatten().ok_or_else(foreign)?;
    let processes = Vec::from_iter(leaders.iter().map(|leader| process::holder(file.as_fd(), *leader)));
    if processes.iter().all(Option::is_none) {
        return Ok(None);
    }

    let mut bytes = vec![0; Control::bytes(local_size)];
    file.read_exact_at(&mut bytes, 0).doing("read a job's memory")?;
    let copy = File::from(memory::create(bytes.len())?);
    copy.write_all_at(&bytes, 0).doing("copy a job's memory")?;
    let members = MemberList::new(leaders.iter().map(|leader| (*leader as u64, [0; 16])))?;
    let control = Control::new(copy.into(), bytes.len(), members, process::identity()?, 0)?;
    if size > local_size {
        control.join_hosts(&names);
    }
    let rank =
        |(rank, process)| RunningRank { rank: names[rank], process, state: control.describe(rank, process) };
    let ranks = processes.into_iter().enumerate().map(rank).collect();
    Ok(Some(RunningCommunicator {
        size,
        ranks,
        failure: control.check().err(),
        last_calls: control.last_calls(),
    }))
}
