//! The fault campaign: random programs on 2 to 8 ranks, each with a fault at a random moment, set-up included.
//!
//! They run on one host, on its CPUs or its GPU, and across hosts that are network namespaces, where links fail too.
//! Survivors must name the victim alike, agree on who is left, and finish the program with right results. Nothing
//! may hang, and nothing may be left behind. `CAMPAIGN_SEEDS=0..1000` chooses the acts.

mod act;
#[allow(dead_code, reason = "the tests of clusters use the rest")]
#[path = "../namespaces/mod.rs"]
mod namespaces;
mod player;
mod verdict;

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use act::{Act, Cue, Fault, HOST_TIMEOUT, HOSTS, MOST_RANKS, News, Stage};
use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Trial};
use namespaces::Cluster;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tutti::UniqueId;
use tutti_check::cuda::{self, is_under_mps};
use verdict::Figures;

/// Tells a player its device.
const PLAYER: &str = "CAMPAIGN_PLAYER";
/// Only a hang takes this long.
const LIMIT: Duration = Duration::from_secs(120);

fn main() -> Result<ExitCode> {
    if let Ok(device) = std::env::var(PLAYER) {
        return player::serve(device == "gpu").map(|()| ExitCode::SUCCESS);
    }
    let lacks_gpu = tutti::gpus().is_err() && std::env::var_os("SUITE_REQUIRE_GPU").is_none();
    let trial = |name: &str, stage, is_ignored| {
        let run = move || Ok(direct(stage).map_err(|why| format!("{why:#}"))?);
        Trial::test(format!("{name}::faults"), run).with_ignored_flag(is_ignored)
    };
    let trials = vec![
        trial("cpu", Stage::Cpu, false),
        trial("gpu", Stage::Gpu, lacks_gpu),
        trial("hosts", Stage::Hosts, Cluster::new(1).is_err()),
    ];
    Ok(libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials).exit_code())
}

fn direct(stage: Stage) -> Result<()> {
    let seeds = std::env::var("CAMPAIGN_SEEDS")
        .unwrap_or(if stage == Stage::Hosts { "0..20" } else { "0..50" }.to_owned());
    let (first, end) = seeds.split_once("..").context("write the seeds as 0..1000")?;
    let gpu = (stage == Stage::Gpu).then(|| cuda::Context::retain(0)).transpose()?;
    let under_mps = gpu.is_some() && is_under_mps()?;
    let folder = std::env::temp_dir().join(format!("tutti-campaign-{}", std::process::id()));
    std::fs::create_dir(&folder)?;
    let (shared_files, free_bytes) =
        (files_in_shared_memory(), || gpu.map_or(Ok(0), cuda::Context::free_bytes));
    let free_at_first = free_bytes()?;

    let (mut troupe, mut figures) = (Troupe::new(stage, under_mps, &folder)?, Figures::default());
    let free_when_idle = free_bytes()?;
    for seed in first.parse()?..end.parse()? {
        let act = Act::new(seed, stage, under_mps);
        troupe.perform(&act, &mut figures).with_context(|| {
            let call = act.step.map(|step| act.case((0, step), act.victim, act.ranks));
            format!("CAMPAIGN_SEEDS={seed}..{}, {act:?} at {call:?}", seed + 1)
        })?;
    }
    figures.print();
    // The driver keeps a little for graphs, but any one act takes more than this.
    let kept = free_when_idle.saturating_sub(free_bytes()?);
    ensure!(kept <= MOST_RANKS * (4 << 20), "idle players keep {kept} more bytes of the GPU than they did");
    drop(troupe);
    ensure!(under_mps || free_bytes()? >= free_at_first, "GPU memory outlives all players");
    ensure!(files_in_shared_memory() <= shared_files, "files are left in /dev/shm");
    std::fs::remove_dir(folder).context("files are left in the players' folder")
}

fn files_in_shared_memory() -> usize {
    std::fs::read_dir("/dev/shm").map_or(0, Iterator::count)
}

fn resume((pid, time): (Pid, Instant)) -> Result<()> {
    std::thread::sleep(time.saturating_duration_since(Instant::now()));
    Ok(kill_process(pid, Signal::CONT)?)
}

/// A player's index, and its news. There is none when it has ended.
type Heard = (usize, Option<News>);

/// The players' processes.
struct Troupe<'a> {
    stage: Stage,
    cluster: Option<Cluster>,
    under_mps: bool,
    /// Their working and temporary folder.
    folder: &'a Path,
    players: Vec<Child>,
    news: (Sender<Heard>, Receiver<Heard>),
}

impl<'a> Troupe<'a> {
    fn new(stage: Stage, under_mps: bool, folder: &'a Path) -> Result<Self> {
        let cluster = (stage == Stage::Hosts).then(|| Cluster::new(HOSTS)).transpose()?;
        let mut troupe = Self { stage, cluster, under_mps, folder, players: Vec::new(), news: channel() };
        for index in 0..MOST_RANKS {
            troupe.players.push(troupe.hire(index)?);
        }
        troupe.await_new(MOST_RANKS).map(|()| troupe)
    }

    fn await_new(&self, players: usize) -> Result<()> {
        for _ in 0..players {
            ensure!(matches!(self.hear()?, (_, Some(News::Idle))), "a player did not start");
        }
        Ok(())
    }

    fn hire(&self, index: usize) -> Result<Child> {
        const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";
        let mut command =
            self.cluster.as_ref().map_or(Command::new("env"), |cluster| cluster.shell(index % HOSTS, ""));
        command.arg(std::env::current_exe()?);
        command
            .env("TUTTI_HOST_TIMEOUT", format!("{HOST_TIMEOUT:?}"))
            .env("TUTTI_TOKEN", "campaign")
            .env("UCX_LOG_FILE", "stderr")
            .env("TUTTI_NET", std::env::var("TUTTI_NET").as_deref().unwrap_or("tcp"));
        command
            .env(PLAYER, if self.stage == Stage::Gpu { "gpu" } else { "cpu" })
            .current_dir(self.folder)
            .env("TMPDIR", self.folder)
            .env_remove(QUEUES);
        command.envs((index == 1 && !self.under_mps).then_some((QUEUES, "32")));
        command.env("TUTTI_LOG", std::env::var("TUTTI_LOG").unwrap_or("off".to_owned()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (lines, sender) =
            (BufReader::new(child.stdout.take().context("no pipe")?).lines(), self.news.0.clone());
        std::thread::spawn(move || {
            let news = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok()).map(Some);
            news.chain([None]).try_for_each(|news| sender.send((index, news)).ok())
        });
        Ok(child)
    }

    fn hear(&self) -> Result<Heard> {
        self.news.1.recv_timeout(LIMIT).context("it hung")
    }

    fn perform(&mut self, act: &Act, figures: &mut Figures) -> Result<()> {
        let (switch, all) = (self.cluster.as_ref().map(|cluster| cluster.switch.clone()), 0..act.ranks);
        let id = match switch {
            Some(_) => format!(
                "10.0.0.{}:{}",
                act.host_of(act.roll("first host", act.ranks)) + 1,
                10_000 + act.seed % 10_000
            ),
            None => UniqueId::new()?.to_string(),
        };
        let cast = act
            .threads_of
            .map_or(all.clone().map(|rank| (act.players[rank], vec![rank])).collect(), |index| {
                vec![(index, all.collect())]
            });
        for (index, ranks) in cast.clone() {
            let cue = Cue { act: *act, id: id.clone(), ranks, switch: switch.clone() };
            writeln!(
                self.players[index].stdin.as_mut().context("no pipe")?,
                "{}",
                serde_json::to_string(&cue)?
            )?;
        }
        let (mut busy, mut struck, mut reports, mut killed) = (cast.len(), None, Vec::new(), Vec::new());
        // A victim that stays stopped until another rank has timed out, and the earliest time for it to go on.
        let mut frozen = None;
        while busy > 0 {
            match self.hear().with_context(|| format!("after {reports:?}"))? {
                (_, Some(News::Idle)) => busy -= 1,
                (_, Some(News::Done(report))) => reports.push(report),
                (_, Some(News::Broken(why))) => bail!("{why}"),
                (index, Some(News::Struck(time))) => {
                    struck = Some(time);
                    if matches!(act.fault, Fault::Stop | Fault::Freeze) {
                        let pid = Pid::from_child(&self.players[index]);
                        waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED)?;
                        frozen = Some((pid, Instant::now() + act.stop_time()));
                        if act.fault == Fault::Stop || act.step.is_none() {
                            frozen.take().map_or(Ok(()), resume)?;
                        }
                    }
                }
                (_, Some(News::Failed)) => frozen.take().map_or(Ok(()), resume)?,
                (index, None) => {
                    let victims = [(act.fault == Fault::Kill).then_some(act.victim), act.second_victim];
                    let is_victim = victims.into_iter().flatten().any(|rank| act.players[rank] == index);
                    let status = self.players[index].wait()?;
                    ensure!(status.signal() == Some(9) && is_victim, "player {index} had {status}");
                    killed.push(index);
                    busy -= 1;
                }
            }
        }
        if let (Some(switch), Fault::Partition) = (switch, act.fault) {
            switch.reconnect(&act.island())?;
        }
        figures
            .judge(act, &reports, struck.context("the fault never came")?)
            .with_context(|| format!("{reports:?}"))?;
        for index in &killed {
            self.players[*index] = self.hire(*index)?;
        }
        self.await_new(killed.len())
    }
}

impl Drop for Troupe<'_> {
    fn drop(&mut self) {
        for player in &mut self.players {
            // An idle one ends with its input.
            drop(player.stdin.take());
            if !self.under_mps {
                let _ = player.kill();
            }
        }
        self.players.iter_mut().for_each(|player| _ = player.wait());
    }
}
