//! `tutti check`: runs the correctness matrix, as one job for each number of ranks and each layout.

use std::process::Command;

use crate::process::explain;
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use indicatif::ProgressBar;
use tutti::raw::Memory;
use tutti::{Communicator, ErrorKind, Heap};
use tutti_check::hip::is_amd;
use tutti_check::matrix::{self, Matrix, Names};
use tutti_check::{Rig, Scope, Team, spelling};

use crate::placing::{self, Device, Layout, QUEUES, parse_rank_counts};
use crate::process::{exit_now, progress_bar, say};
use tutti_check::serving::ServingCase;

/// Tells a process that `tutti check` started it, as one rank of a job. Its value says whether the job can have a heap.
const RANK_OF_JOB: &str = "_TUTTI_CHECK_JOB";

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Where the buffers are [default: the GPU if it is usable, else the CPU]
    #[arg(long)]
    device: Option<Device>,
    /// Numbers of ranks, such as 4, 2,8 or 1..8
    #[arg(long, value_name = "LIST", default_value = "1..8", value_parser = parse_rank_counts)]
    ranks: Names<usize>,
    /// The GPUs that the ranks take in turn, such as 0,1 [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    devices: Vec<usize>,
    /// Who makes the ranks' calls [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    layout: Vec<Layout>,
    /// Check one job, whose processes pose as these hosts, such as 0,0,1
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with_all = ["ranks", "layout"], value_parser = crate::launch::parse_posed_host)]
    hosts: Vec<String>,
    #[command(flatten)]
    matrix: Matrix,
}

struct Job<'a> {
    matrix: &'a Matrix,
    gpus: &'a [usize],
    ranks: usize,
    pub layout: Layout,
    /// The host of each rank, if there are several.
    hosts: Vec<String>,
    has_heap: bool,
}

/// Runs the matrix, and returns the exit status.
pub(crate) fn run(flags: &Flags) -> Result<u8> {
    let matrix = &flags.matrix;
    let is_child = std::env::var_os(RANK_OF_JOB).is_some();
    let is_rank = is_child || tutti::launched()?.is_some_and(|place| place.size > 1);
    let gpu_flags = [
        ("--graph", matrix.graph == Some(true)),
        ("that --scope", matrix.scope.iter().any(|scope| *scope != Scope::Stream)),
        ("that kind of --buffers", matrix.buffers.iter().any(|kind| kind.needs_gpu())),
    ];
    let users_queues = std::env::var_os(QUEUES);
    let mut notes = Vec::new();
    let names = placing::usable_gpus(flags.device, &flags.devices, &gpu_flags, !is_rank, &mut notes)?;
    let gpus = &placing::chosen(&flags.devices, names.len());
    if is_rank {
        let comm = Communicator::from_env()?;
        let hosts = (0..comm.size()).filter_map(|rank| comm.network().and(comm.host_of(rank)));
        let hosts = hosts.map(|host| host.to_string()).collect();
        let has_heap = std::env::var(RANK_OF_JOB).as_deref() != Ok("false");
        let job = Job { matrix, gpus, ranks: comm.size(), layout: Layout::Processes, hosts, has_heap };
        ensure!(is_child || job.count() > 0, "no case passes these filters");
        let has_failed = job.run_on(Some(&comm));
        if !is_child && !has_failed && comm.rank() == 0 {
            announce(job.count(), gpus);
        }
        return Ok(has_failed.into());
    }
    let no_heap = lacks_heap(gpus);
    notes.extend(no_heap.iter().map(|why| format!("the cases on a heap are skipped, since {why}")));
    notes.iter().for_each(|note| say(format_args!("{note}")));

    let (sizes, layouts) = match (flags.hosts.len(), &flags.layout[..]) {
        (0, []) => (&flags.ranks[..], Layout::value_variants()),
        (0, layouts) => (&flags.ranks[..], layouts),
        (ranks, _) => (&[ranks][..], &[Layout::Processes][..]),
    };
    let (mut cases, mut failed_jobs) = (0, 0);
    for (&ranks, &layout) in sizes.iter().flat_map(|ranks| layouts.iter().map(move |layout| (ranks, layout)))
    {
        let is_one_host = flags.hosts.windows(2).all(|pair| pair[0] == pair[1]);
        let job = Job {
            matrix,
            gpus,
            ranks,
            layout,
            hosts: if is_one_host { Vec::new() } else { flags.hosts.clone() },
            has_heap: no_heap.is_none(),
        };
        let count = job.count();
        let has_failed = match layout {
            _ if count == 0 => false,
            Layout::Threads => tutti::spawn(ranks, |comm| Ok(job.run_on(Some(comm))))?[0],
            Layout::Group => job.run_on(None),
            Layout::Processes => {
                let program = crate::process::program()?;
                let mut command = Command::new(&program);
                command
                    .args(["run", "-n", &ranks.to_string()])
                    .args(job.hosts.iter().flat_map(|host| ["--hosts", host]))
                    .arg("--")
                    .arg(program)
                    .args(std::env::args_os().skip(1));
                // More queues break the clients of MPS.
                command
                    .env(RANK_OF_JOB, job.has_heap.to_string())
                    .env_remove(QUEUES)
                    .envs(users_queues.iter().map(|value| (QUEUES, value)));
                !command.status().context("cannot start the ranks")?.success()
            }
        };
        (cases, failed_jobs) = (cases + count, failed_jobs + usize::from(has_failed));
    }
    ensure!(cases > 0, "no case passes these filters");
    ensure!(failed_jobs == 0, "{failed_jobs} of the jobs failed");
    announce(cases, gpus);
    Ok(0)
}

/// Why these GPUs cannot share a heap, as without peer access.
fn lacks_heap(gpus: &[usize]) -> Option<tutti::Error> {
    let make = |comm: &Communicator| {
        comm.attach(gpus[comm.rank()]).and_then(|()| Heap::new(comm, Memory::Gpu).map(drop))
    };
    let may_lack = gpus.iter().any(|gpu| *gpu != gpus[0] || is_amd());
    let outcome = may_lack.then(|| tutti::spawn(gpus.len(), make))?;
    outcome.err().filter(|error| error.kind() == ErrorKind::Unavailable)
}

fn announce(cases: usize, gpus: &[usize]) {
    say(format_args!("all {cases} cases are right, on the {}", if gpus.is_empty() { "CPU" } else { "GPU" }));
}

impl Job<'_> {
    /// Graphs of threads on one GPU need a hardware queue each, and HIP has few.
    fn matrix(&self) -> Matrix {
        let lacks_queues =
            self.layout == Layout::Threads && (1..self.ranks).contains(&self.gpus.len()) && is_amd();
        Matrix { graph: self.matrix.graph.or(lacks_queues.then_some(false)), ..self.matrix.clone() }
    }

    fn cases(&self) -> Vec<(matrix::Choice, Vec<tutti_check::Case>)> {
        let callers =
            if self.has_heap && self.layout != Layout::Group { Scope::value_variants() } else { &[] };
        self.matrix().cases(self.ranks, !self.gpus.is_empty(), callers, self.layout)
    }

    fn serving_cases(&self) -> Vec<ServingCase> {
        if self.layout == Layout::Group {
            Vec::new()
        } else {
            self.matrix().serving_cases(self.ranks, !self.gpus.is_empty(), self.layout)
        }
    }

    fn count(&self) -> usize {
        self.cases().iter().map(|(_, cases)| cases.len()).sum::<usize>() + self.serving_cases().len()
    }

    /// The command that selects this job.
    fn command(&self) -> String {
        let device = if self.gpus.is_empty() {
            "--device cpu".to_owned()
        } else {
            format!("--devices {}", placing::list(self.gpus))
        };
        if !self.hosts.is_empty() {
            return format!("tutti check {device} --hosts {}", self.hosts.join(","));
        }
        format!("tutti check {device} --ranks {} --layout {}", self.ranks, spelling(self.layout))
    }

    /// Does one thread's part. Rank 0 reports, and returns whether anything was wrong.
    fn run_on(&self, comm: Option<&Communicator>) -> bool {
        let (cases, serving) = (self.cases(), self.serving_cases());
        let arena = serving
            .iter()
            .map(|case| case.room(self.ranks))
            .fold(matrix::arena_for(&cases, self.ranks), usize::max);
        let reports = comm.is_none_or(|comm| comm.rank() == 0);
        let title = format!("{} ranks, {}", self.ranks, spelling(self.layout));
        let bar = if reports { progress_bar(title, self.count()) } else { ProgressBar::hidden() };
        let mut has_failed = false;
        let rig = Rig::new(Team(comm), self.ranks, self.gpus, arena);
        let outcome = rig.and_then(|mut rig| {
            let mut report = |flags: &str, wrong| {
                bar.inc(1);
                if wrong > 0 && reports {
                    has_failed = true;
                    bar.suspend(|| {
                        say(format_args!("{wrong} wrong values from: {} {flags}", self.command()))
                    });
                }
            };
            matrix::run(&mut rig, &cases, &mut report)?;
            tutti_check::serving::matrix::run(&mut rig, &serving, report)?;
            rig.meet()
        });
        bar.finish_and_clear();
        if let Err(error) = outcome {
            // The other ranks may be waiting for this one.
            say(format_args!("failed: {} {}", self.command(), explain(&error)));
            exit_now(1);
        }
        has_failed
    }
}
