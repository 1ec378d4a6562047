//! Ranks, hosts and links fail while a job is at work.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::job::{Rank, all_say, start};
use crate::namespaces::Cluster;

const SHORT_HOST_TIMEOUT: &str = "export TUTTI_HOST_TIMEOUT=2";
const LOSE_THIRD_HOST: &str = "ip neighbour replace 10.0.0.3 lladdr 02:00:00:00:00:99 dev eth0 nud permanent";

fn at_work(cluster: &Cluster, hosts: &[usize], network: &str, prelude: &str) -> Result<Vec<Rank>> {
    let mut ranks = start(cluster, hosts, network, "survive", prelude)?;
    all_say(&mut ranks, "working").map(|()| ranks)
}

/// Its forked child lives on, and the host's own timeout is never reached.
pub(crate) fn a_killed_rank_is_survived(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = at_work(&cluster, &[0, 0, 1, 2, 2], network, "export TUTTI_HOST_TIMEOUT=never")?;
    let mut victim = ranks.remove(2);
    victim.process.kill()?;
    all_say(&mut ranks, "Died of [2]")?;
    all_say(&mut ranks, "ranks [0, 1, 3, 4] on hosts [0, 0, 1, 1] are right")
}

/// As it comes, UCX's TCP transport aborts a process whose peer goes at the wrong moment.
pub(crate) fn a_kill_amid_new_connections_ends_no_survivor(network: &str) -> Result<()> {
    let cluster = Cluster::new(4)?;
    for trial in 0..20 {
        let mut ranks = start(&cluster, &[0, 1, 2, 3], network, "duplicate", "export TUTTI_LOG=off")?;
        all_say(&mut ranks, "working")?;
        std::thread::sleep(Duration::from_millis(3 * trial));
        drop(ranks.remove(trial as usize % 4));
        for rank in &mut ranks {
            let status = rank.expect("Died").and_then(|_| Ok(rank.process.wait()?))?;
            ensure!(status.success(), "a survivor had {status}");
        }
    }
    Ok(())
}

/// The host of rank 0 goes without a packet, as at a power cut.
pub(crate) fn a_dead_host_is_survived(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = at_work(&cluster, &[0, 0, 1, 2, 2], network, SHORT_HOST_TIMEOUT)?;
    cluster.switch.cut_off(&[0])?;
    ranks.drain(..2);
    all_say(&mut ranks, "the host of ranks 0 and 1, at 10.0.0.1, is dead or cut off")?;
    all_say(&mut ranks, "ranks [2, 3, 4] on hosts [0, 1, 1] are right")
}

pub(crate) fn a_minority_goes_on_only_if_it_asks(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = at_work(&cluster, &[0, 0, 1, 2, 2], network, SHORT_HOST_TIMEOUT)?;
    cluster.switch.cut_off(&[2])?;
    all_say(&mut ranks[..3], "Died of [3, 4]")?;
    all_say(&mut ranks[..3], "ranks [0, 1, 2] on hosts [0, 0, 1] are right")?;
    all_say(&mut ranks[3..], "is dead or cut off")?;
    all_say(&mut ranks[3..], "NoQuorum of [0, 1, 2]")?;
    all_say(&mut ranks[3..], "ranks [3, 4] on hosts [0, 0] are right")
}

pub(crate) fn of_two_equal_hosts_the_first_goes_on(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = at_work(&cluster, &[0, 1, 1, 0], network, SHORT_HOST_TIMEOUT)?;
    cluster.switch.cut_off(&[0])?;
    all_say(&mut ranks, "is dead or cut off")?;
    all_say(&mut ranks[1..3], "NoQuorum of [0, 3]")?;
    [0, 3]
        .into_iter()
        .try_for_each(|rank| ranks[rank].expect("ranks [0, 3] on hosts [0, 0] are right").map(drop))
}

/// They would win the tie.
pub(crate) fn ranks_that_are_stopped_beside_a_survivor_do_not_count(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = at_work(&cluster, &[0, 0, 0, 1], network, "export TUTTI_TIMEOUT=4")?;
    ranks[..2].iter().try_for_each(|rank| kill_process(Pid::from_child(&rank.process), Signal::STOP))?;
    all_say(&mut ranks[2..], "Timeout")?;
    all_say(&mut ranks[2..], "ranks [2, 3] on hosts [0, 1] are right")
}

/// The last two hosts lose each other, and both still reach the first.
pub(crate) fn one_of_a_broken_pair_is_left_out(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = at_work(&cluster, &[0, 1, 2], network, SHORT_HOST_TIMEOUT)?;
    cluster.run(1, LOSE_THIRD_HOST)?;
    all_say(&mut ranks, "is dead or cut off")?;
    all_say(&mut ranks[..2], "ranks [0, 1] on hosts [0, 1] are right")?;
    all_say(&mut ranks[2..], "rank 2 is left out")
}

/// The host timeout is never reached.
pub(crate) fn a_pair_that_only_times_out_is_left_out_too(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks =
        start(&cluster, &[0, 1, 2], network, "persist", "export TUTTI_TIMEOUT=2 TUTTI_HOST_TIMEOUT=never")?;
    all_say(&mut ranks, "working")?;
    cluster.run(1, LOSE_THIRD_HOST)?;
    ranks[0].expect("2 ranks are left").map(drop)
}

/// No side of three has a quorum meanwhile.
pub(crate) fn all_go_on_once_the_network_is_back(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 2], network, "retry", "export TUTTI_HOST_TIMEOUT=2")?;
    all_say(&mut ranks, "working")?;
    cluster.switch.run("ip link set eth0-0 nomaster; ip link set eth0-1 nomaster")?;
    all_say(&mut ranks, "is dead or cut off")?;
    all_say(&mut ranks, "NoQuorum")?;
    cluster.switch.reconnect(&[0, 1])?;
    ranks.iter_mut().try_for_each(|rank| rank.tell("try again"))?;
    all_say(&mut ranks, "ranks [0, 1, 2] on hosts [0, 1, 2] are right")
}

/// Rank 0 decides on all five ranks, but `fault` keeps the second host's three from hearing of that.
fn decide_unheard(
    cluster: &Cluster,
    network: &str,
    fault: impl Fn(&[Rank]) -> Result<()>,
) -> Result<Vec<Rank>> {
    let mut ranks = start(cluster, &[0, 0, 1, 1, 1], network, "shrink when told", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    [0, 2, 3, 4].into_iter().try_for_each(|rank| ranks[rank].tell("shrink"))?;
    std::thread::sleep(Duration::from_secs(2));
    fault(&ranks[2..])?;
    ranks[1].tell("shrink").map(|()| ranks)
}

/// The three go on alone, and close the listeners that the decision names.
pub(crate) fn a_partition_during_a_shrink_makes_no_second_job(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = decide_unheard(&cluster, network, |_| cluster.switch.cut_off(&[1]))?;
    let (minority, majority) = ranks.split_at_mut(2);
    all_say(minority, "of [2, 3, 4]")?;
    all_say(majority, "3 ranks go on")?;
    cluster.switch.reconnect(&[1])?;
    minority.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(minority, "NoQuorum of [2, 3, 4]")
}

pub(crate) fn ranks_that_die_during_a_shrink_do_not_count(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let stop = |rank: &Rank| Ok(kill_process(Pid::from_child(&rank.process), Signal::STOP)?);
    let mut ranks = decide_unheard(&cluster, network, |ranks| ranks.iter().try_for_each(stop))?;
    std::thread::sleep(Duration::from_secs(2));
    ranks.truncate(2);
    all_say(&mut ranks, "Died")?;
    ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(&mut ranks, "2 ranks go on")
}

/// By the time that the network is back, its ports are closed, and its kernels have stopped retransmitting.
pub(crate) fn a_majority_that_has_ended_since_its_shrink_still_counts(network: &str) -> Result<()> {
    const DROP_DATA_AND_FIN: &str = "nft 'add table inet last; add chain inet last in { type filter hook input priority 0; }; \
                                   add rule inet last in iifname eth0 tcp flags & (psh | fin) != 0 drop'";
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 1, 2, 2], network, "shrink when told", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    cluster.switch.cut_off(&[1])?;
    ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    let mut minority = Vec::from_iter(ranks.drain(1..3));
    all_say(&mut ranks, "3 ranks go on")?;
    drop(ranks);
    all_say(&mut minority, "NoQuorum")?;
    cluster.run(1, DROP_DATA_AND_FIN)?;
    cluster.switch.reconnect(&[1])?;
    minority.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(&mut minority, "NoQuorum of [0, 3, 4]")
}

/// The first two hosts give each other up. That they are back shows only once rank 0 waits for the third.
pub(crate) fn a_host_that_is_back_takes_part_in_a_shrink(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 2], network, "shrink when told", "export TUTTI_HOST_TIMEOUT=1")?;
    all_say(&mut ranks, "working")?;
    cluster.run(0, "ip route add blackhole 10.0.0.2")?;
    ranks[..2].iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    std::thread::sleep(Duration::from_secs(4));
    cluster.run(0, "ip route delete blackhole 10.0.0.2")?;
    std::thread::sleep(Duration::from_secs(2));
    ranks[2].tell("shrink")?;
    all_say(&mut ranks, "3 ranks go on")
}

pub(crate) fn trying_a_shrink_again_takes_no_more_descriptors(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let hosts = [0, 1, 1, 1, 1, 1, 1, 1];
    let mut ranks = start(&cluster, &hosts, network, "shrink when told", "export TUTTI_HOST_TIMEOUT=500ms")?;
    all_say(&mut ranks, "working")?;
    cluster.switch.cut_off(&[1])?;
    let mut descriptors_after_attempt = || {
        ranks[0].tell("shrink").and_then(|()| ranks[0].expect("NoQuorum"))?;
        anyhow::Ok(std::fs::read_dir(format!("/proc/{}/fd", ranks[0].process.id()))?.count())
    };
    let counts = (0..4).map(|_| descriptors_after_attempt()).collect::<Result<Vec<_>>>()?;
    ensure!(counts[3] < counts[1] + hosts.len(), "it has had {counts:?} descriptors");
    Ok(())
}

/// Each attempt to connect fails at once, as it would if the other processes had ended.
pub(crate) fn a_route_that_refuses_is_no_death(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = at_work(&cluster, &[0, 1, 2], network, SHORT_HOST_TIMEOUT)?;
    cluster.switch.cut_off(&[2])?;
    cluster.run(2, "ip route add blackhole 10.0.0.1; ip route add prohibit 10.0.0.2")?;
    all_say(&mut ranks, "is dead or cut off")?;
    all_say(&mut ranks[..2], "ranks [0, 1] on hosts [0, 1] are right")?;
    all_say(&mut ranks[2..], "NoQuorum of [0, 1]")
}

/// Its answer to a new connection is that of a closed port.
pub(crate) fn a_firewall_that_rejects_is_no_death(network: &str) -> Result<()> {
    const REJECT: &str = "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }; \
                          add rule inet wall in iifname eth0 ip protocol tcp ip saddr 10.0.0.3 reject; \
                          add chain inet wall out { type filter hook output priority 0; }; \
                          add rule inet wall out ip protocol tcp ip daddr 10.0.0.3 drop'";
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 2], network, "shrink when told", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    (0..2).try_for_each(|host| cluster.run(host, REJECT).map(drop))?;
    ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(&mut ranks[..2], "2 ranks go on")?;
    all_say(&mut ranks[2..], "NoQuorum of [0, 1]")
}

/// Has a firewall answer these packets between the third host and the others, as the kernel of an ended process would.
fn reset_around_third_host(cluster: &Cluster, packets: &str) -> Result<()> {
    (0..3).try_for_each(|host| {
        let from = if host == 2 { "!= 10.0.0.3" } else { "10.0.0.3" };
        let rules = format!(
            "nft 'add table inet wall; add chain inet wall in {{ type filter hook input priority 0; }}; \
             add rule inet wall in iifname eth0 ip saddr {from} tcp flags {packets} reject with tcp reset'"
        );
        cluster.run(host, &rules).map(drop)
    })
}

const ALL_BUT_RESETS: &str = "& rst == 0";
const NEW_CONNECTIONS: &str = "& (syn | ack) == syn";

/// A duplicate's set-up needs no new connection, so it can be made behind the firewall.
pub(crate) fn a_firewall_that_resets_is_no_death(network: &str) -> Result<()> {
    let cases = [
        (ALL_BUT_RESETS, "shrink until it works"),
        (NEW_CONNECTIONS, "shrink until it works"),
        (NEW_CONNECTIONS, "duplicate and shrink"),
    ];
    cases.into_iter().try_for_each(|(packets, role)| {
        let cluster = Cluster::new(3)?;
        let mut ranks = start(&cluster, &[0, 1, 2], network, role, SHORT_HOST_TIMEOUT)?;
        all_say(&mut ranks, "working")?;
        reset_around_third_host(&cluster, packets)?;
        ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
        all_say(&mut ranks[..2], "2 ranks go on")?;
        all_say(&mut ranks[2..], "it may not go on").map_err(|why| anyhow!("{packets}, {role}: {why}"))
    })
}

pub(crate) fn a_firewall_after_a_death_makes_no_second_job(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 2], network, "shrink until it works", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    ranks.remove(0);
    reset_around_third_host(&cluster, ALL_BUT_RESETS)?;
    ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(&mut ranks[1..], "it may not go on")
}

/// Rank 2 makes no call during the outage. By its shrink, the others have gone on and ended, and the network is back.
pub(crate) fn an_outage_that_no_call_has_met_makes_no_second_job(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 2], network, "shrink before any call", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    cluster.switch.cut_off(&[2])?;
    let mut minority = ranks.split_off(2);
    ranks.iter_mut().try_for_each(|rank| rank.tell("shrink"))?;
    all_say(&mut ranks, "2 ranks go on")?;
    drop(ranks);
    cluster.switch.reconnect(&[2])?;
    minority[0].tell("shrink")?;
    all_say(&mut minority, "it may not go on")
}

/// With no fault of the network, closed ports do show that ranks have ended.
pub(crate) fn the_last_rank_outlives_the_other_hosts(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let mut ranks = start(&cluster, &[0, 1, 1, 2], network, "shrink when told", SHORT_HOST_TIMEOUT)?;
    all_say(&mut ranks, "working")?;
    ranks.drain(..3);
    ranks[0].tell("shrink")?;
    all_say(&mut ranks, "1 ranks go on")
}

/// The kernel's own retransmissions, at intervals that double, would come too late.
pub(crate) fn an_outage_below_the_host_timeout_is_outlasted(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = start(&cluster, &[0, 1], network, "wait", "export TUTTI_HOST_TIMEOUT=5")?;
    all_say(&mut ranks, "working")?;
    cluster.switch.cut_off(&[1])?;
    std::thread::sleep(Duration::from_secs(4));
    cluster.switch.reconnect(&[1])?;
    ranks[0].tell("finish")?;
    all_say(&mut ranks, "ranks [0, 1] on hosts [0, 1] are right")
}
