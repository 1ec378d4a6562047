//! Whether an act went as promised, and how long its ranks took to notice and to recover.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::act::{Act, Fault, LONG_TIMEOUT, Report, Stage};

/// Seconds, by what was timed.
#[derive(Default)]
pub(crate) struct Figures {
    times: BTreeMap<String, Vec<f64>>,
    faults: BTreeMap<Fault, usize>,
    in_set_up: usize,
    checked_calls: usize,
}

impl Figures {
    /// Takes the reports of all ranks that live, and the time of the fault.
    pub(crate) fn judge(&mut self, act: &Act, reports: &[Report], struck: f64) -> Result<()> {
        check_is_one_job(act, reports)?;
        let others: Vec<_> =
            reports.iter().filter(|report| report.rank != act.victim || act.fault.is_of_network()).collect();
        match act.fault {
            Fault::Partition | Fault::HealingPartition => check_partition(act, reports)?,
            _ => check_failures(act, &others).and_then(|()| check_members(act, reports, &others))?,
        }

        let failures: Vec<_> = others.iter().filter_map(|report| report.failure.as_ref()).collect();
        let kind = failures.first().map_or("nothing", |(kind, ..)| kind);
        *self.faults.entry(act.fault).or_default() += 1;
        self.in_set_up += usize::from(act.step.is_none());
        self.checked_calls += reports.iter().map(|report| report.checked_calls).sum::<usize>();
        let latest = |times: Vec<f64>| times.into_iter().reduce(f64::max);
        if let Some(heard) =
            latest(failures.iter().map(|failure| failure.3).collect()).filter(|_| kind != "Timeout")
        {
            let fault = if act.fault.is_of_network() { "a partition" } else { "the fault" };
            self.times
                .entry(format!("from {fault} until all have `{kind}`"))
                .or_default()
                .push(heard - struck);
        }
        let [asked, done] =
            [0, 1].map(|end| latest(reports.iter().filter_map(|report| Some(report.shrink?[end])).collect()));
        let took = done.zip(asked).map_or(0.0, |(done, asked)| done - asked);
        ensure!(took < LONG_TIMEOUT.as_secs_f64(), "a shrink waited until its timeout");
        if let (Some(asked), Some(done), None) = (asked, done, act.second_victim) {
            self.times
                .entry("from the last rank's shrink until all have done".to_owned())
                .or_default()
                .push(done - asked);
        }
        Ok(())
    }

    pub(crate) fn print(&mut self) {
        println!("{:?}, {} in set-up; {} calls checked", self.faults, self.in_set_up, self.checked_calls);
        for (what, times) in &mut self.times {
            times.sort_by(f64::total_cmp);
            let [median, most] = [times.len() / 2, times.len() - 1].map(|at| times[at] * 1e3);
            println!("{what}: median {median:.1} ms, at most {most:.1} ms, of {}", times.len());
        }
    }
}

/// Those that finish have the same members, and are those members.
fn check_is_one_job(act: &Act, reports: &[Report]) -> Result<()> {
    let mut finished: Vec<_> =
        reports.iter().filter(|report| report.members.is_some()).map(|report| report.rank).collect();
    finished.sort();
    let is_right = |members: &Vec<usize>| *members == finished;
    ensure!(reports.iter().flat_map(|report| &report.members).all(is_right), "ranks disagree on who is left");
    ensure!(act.second_victim.is_none_or(|rank| !finished.contains(&rank)), "a killed rank has finished");
    Ok(())
}

/// All but the victim have the right error, or none.
fn check_failures(act: &Act, others: &[&Report]) -> Result<()> {
    let failures: Vec<_> = others.iter().filter_map(|report| report.failure.as_ref()).collect();
    let expected: &[&str] = match act.fault {
        Fault::Kill if act.step.is_none() => &["Died", "Timeout"],
        Fault::Kill => &["Died"],
        // A host that wakes up during set-up may still be in time for its guests.
        Fault::Freeze if act.step.is_none() => &["Timeout", "nothing"],
        Fault::Freeze | Fault::Late => &["Timeout"],
        Fault::Mismatch => &["Mismatch"],
        Fault::Abort => &["Aborted"],
        Fault::Leave => &["Left"],
        _ => &["nothing"],
    };
    let kinds = others.iter().map(|report| report.failure.as_ref().map_or("nothing", |(kind, ..)| kind));
    ensure!(
        kinds.into_iter().all(|kind| expected.contains(&kind)) && [0, others.len()].contains(&failures.len()),
        "expected one of {expected:?} on all ranks"
    );
    for (kind, ranks, message, _) in &failures {
        // A host that stops before it has answered a guest is known to that only by its process.
        let is_unnamed =
            |message: &str| act.fault == Fault::Freeze && message.contains("the rank that hosts it");
        let is_between_two = act.fault == Fault::Mismatch
            && (act.ranks == 2 || ranks.len() == 2 && ranks.contains(&act.victim));
        // Ranks that have come only to a root that is lost are absent to the rest.
        let is_among_absent = act.stage == Stage::Hosts
            && act.step.is_none()
            && kind == "Timeout"
            && ranks.contains(&act.victim);
        ensure!(
            *ranks == [act.victim] || is_between_two || is_among_absent || is_unnamed(message),
            "the wrong ranks are named"
        );
        // Hosts share no memory in which one could be first.
        let may_differ = act.stage == Stage::Hosts || is_unnamed(message) || is_unnamed(&failures[0].2);
        ensure!(*message == failures[0].2 || may_differ, "the first causes differ");
    }
    Ok(())
}

/// All finish, but for the victims.
fn check_members(act: &Act, reports: &[Report], others: &[&Report]) -> Result<()> {
    let first = others.first().context("nobody else reported")?;
    // The other of two cannot tell a silent rank 0 from one that goes on alone, unless it sees that process stopped.
    let may_lose_tie = (act.ranks, act.victim) == (2, 0)
        && (act.fault == Fault::Late || act.fault == Fault::Freeze && act.stage == Stage::Hosts);
    if first.had_no_quorum && may_lose_tie {
        return Ok(());
    }
    let has_stayed = reports.iter().any(|report| report.rank == act.victim && report.members.is_some());
    let may_go = matches!(act.fault, Fault::Kill | Fault::Freeze | Fault::Late | Fault::Leave);
    let never_began = act.step.is_none()
        && !has_stayed
        && others
            .iter()
            .all(|report| report.shrink.is_none() && report.failure.is_some() && !report.had_no_quorum);
    let has_finished = |report: &&Report| report.members.is_some();
    ensure!(
        never_began || others.iter().all(has_finished) && (has_stayed || may_go),
        "the wrong ranks are left"
    );
    Ok(())
}

/// Each side blames only the other, and the larger goes on.
fn check_partition(act: &Act, reports: &[Report]) -> Result<()> {
    let island = act.island();
    let side_of = |rank: usize| island.contains(&act.host_of(rank));
    let strength =
        |side: bool| ((0..act.ranks).filter(|rank| side_of(*rank) == side).count(), side_of(0) == side);
    let (winner, is_for_good) = (strength(true) > strength(false), act.fault == Fault::Partition);
    let finished = reports.iter().filter(|report| report.members.is_some()).count();
    for report in reports {
        let side = side_of(report.rank);
        // Once they hear each other again, a side may hear that it was blamed.
        if let Some((_, ranks, message, _)) = report.failure.as_ref().filter(|_| is_for_good) {
            let far = ranks.iter().filter(|rank| side_of(**rank) != side).count();
            // A host that cannot reach the first does not learn who else has come.
            let may_blame_all = message.contains("no rank of this job answers");
            ensure!(
                far > 0 && (far == ranks.len() || may_blame_all),
                "rank {} blames its own side",
                report.rank
            );
        }
        ensure!(!is_for_good || report.failure.is_some(), "rank {} has noticed nothing", report.rank);
        ensure!(!is_for_good || side == winner || report.members.is_none(), "the minority has gone on");
        if act.step.is_some() {
            // Of two hosts that have not found each other again in time, either may be left out.
            let has_gone_on = if is_for_good { report.members.is_some() } else { 2 * finished >= act.ranks };
            ensure!(side != winner || has_gone_on, "the majority has not gone on");
            ensure!(
                !is_for_good || side == winner || report.had_no_quorum,
                "rank {} has not heard why it stops",
                report.rank
            );
        }
    }
    Ok(())
}
