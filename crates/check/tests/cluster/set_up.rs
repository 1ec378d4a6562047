//! The ways in which ranks on several hosts find each other, or are kept apart.

use anyhow::{Result, ensure};

use crate::job::{all_say, start};
use crate::namespaces::Cluster;
use crate::rank::USER;

/// Gives a rank an `/etc/hosts` of its own, which is empty.
const OWN_NAMES: &str = "names=$(mktemp); mount --bind $names /etc/hosts; rm $names";
/// Makes 10.0.0.99 lead to the first host, as a service's address would.
pub(crate) const FORWARD: &str = "nft 'add table ip service; add chain ip service out { type nat hook output priority -100; }; \
                                  add rule ip service out ip daddr 10.0.0.99 dnat to 10.0.0.1'";

pub(crate) fn ipv6_serves_too(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    all_say(
        &mut start(&cluster, &[0, 1, 1], network, "check", "export MASTER_ADDR=fd00::1")?,
        "[0, 1, 1] are right",
    )
}

/// As on Debian, the first host finds its own name on loopback.
pub(crate) fn a_name_may_differ_between_hosts(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let prelude = format!(
        "{OWN_NAMES}; export MASTER_ADDR=first; [ $RANK = 1 ] && at=10.0.0.1 || at=127.0.1.1; echo $at first > /etc/hosts"
    );
    all_say(&mut start(&cluster, &[0, 1, 0], network, "check", &prelude)?, "[0, 1, 0] are right")?;
    for own_name in ["localhost", "0.0.0.0"] {
        let prelude = format!("export LOCAL_WORLD_SIZE=1; [ $RANK = 1 ] || export MASTER_ADDR={own_name}");
        all_say(&mut start(&cluster, &[0, 1], network, "check", &prelude)?, "[0, 1] are right")?;
    }
    Ok(())
}

/// As a pod's does.
pub(crate) fn a_name_may_resolve_late(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let prelude =
        format!("{OWN_NAMES}; export MASTER_ADDR=first; (sleep 1; echo 10.0.0.1 first > /etc/hosts) &");
    all_say(&mut start(&cluster, &[0, 1], network, "check", &prelude)?, "[0, 1] are right")?;
    let prelude = "export MASTER_ADDR=nowhere.invalid TUTTI_TIMEOUT=1";
    all_say(
        &mut start(&cluster, &[1, 1], network, "check", prelude)?,
        "this one has lo (127.0.0.1), eth0 (10.0.0.2)",
    )
}

pub(crate) fn the_first_address_may_be_forwarded(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    (0..2).try_for_each(|host| cluster.run(host, FORWARD).map(drop))?;
    all_say(
        &mut start(&cluster, &[0, 1, 0], network, "check", "export MASTER_ADDR=10.0.0.99")?,
        "[0, 1, 0] are right",
    )
}

/// As in vLLM, Ray and `mp.spawn`.
pub(crate) fn an_id_is_carried_to_other_hosts_with_no_launcher(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    let prelude =
        "export PLACE=\"$RANK $WORLD_SIZE\"; unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT TUTTI_TOKEN HOME";
    let mut ranks = start(&cluster, &[1, 0, 1, 2], network, "check", prelude)?;
    let id = ranks[0].expect("")?;
    ranks.iter_mut().try_for_each(|rank| rank.tell(&id))?;
    all_say(&mut ranks, "[0, 1, 0, 2] are right")
}

/// The variables are those of `srun --mpi=pmi2`, and the hosts share a home folder.
pub(crate) fn slurm_needs_no_token(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let prelude = format!(
        "export SLURM_JOB_ID=41 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST='10.0.0.[1-2]'
         export SLURM_PROCID=$RANK SLURM_LOCALID=0 PMI_RANK=$RANK PMI_SIZE=2 PMI_JOBID=41.0 HOME='{}'
         unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT TUTTI_TOKEN XDG_CONFIG_HOME",
        env!("CARGO_TARGET_TMPDIR")
    );
    all_say(&mut start(&cluster, &[0, 1], network, "check", &prelude)?, "[0, 1] are right")
}

/// Each starts one rank of a job with the usual variables, on one host.
pub(crate) fn two_users_do_not_meet(network: &str) -> Result<()> {
    let cluster = Cluster::new(1)?;
    let prelude = format!(
        "mount -t tmpfs none /mnt; export HOME=/mnt {USER}=6100$RANK TUTTI_TIMEOUT=15; unset TUTTI_TOKEN XDG_CONFIG_HOME"
    );
    let apart = format!("{prelude}; export MASTER_ADDR=localhost MASTER_PORT=29400 TUTTI_TIMEOUT=2");
    let [mut by_port, mut by_socket] = [
        start(&cluster, &[0, 0], network, "check", &prelude)?,
        start(&cluster, &[0, 0], network, "check", &apart)?,
    ];
    all_say(&mut by_socket, "did not come before the timeout")?;
    by_port[1].expect("has another secret than this rank").map(drop)
}

/// The timeout is never reached. Rank 2 never comes, so set-up is still under way.
pub(crate) fn a_host_that_is_lost_in_set_up_is_named(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let prelude = "export WORLD_SIZE=3 TUTTI_HOST_TIMEOUT=1 TUTTI_TIMEOUT=12; exec 2>&1";
    let mut ranks = start(&cluster, &[0, 1], network, "check", prelude)?;
    all_say(&mut ranks, "so far for rank 2")?;
    cluster.switch.cut_off(&[1])?;
    ranks[0].expect("set-up: the host of rank 1 is dead or cut off")?;
    ranks[1].expect("set-up: the host of rank 0 is dead or cut off").map(drop)
}

pub(crate) fn ucx_is_no_default_without_rdma(_: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks =
        start(&cluster, &[0, 1], "", "wait", "unset TUTTI_NET; export TUTTI_LOG=info; exec 2>&1")?;
    for rank in &mut ranks {
        let mut lines = std::iter::from_fn(|| rank.expect("").ok()).take_while(|line| line != "working");
        ensure!(lines.by_ref().filter(|line| line.contains("over tcp")).count() == 1, "it is not on TCP");
    }
    // Only its own door is open, which asks for the secret.
    let listening = cluster.run(1, "ss --listening --tcp --no-header")?;
    ensure!(listening.lines().count() == 1, "{listening}");
    Ok(())
}

/// It has been waiting for longer than the root, which alone knows who is missing.
pub(crate) fn a_host_that_came_early_names_the_absent_rank(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let prelude = "export WORLD_SIZE=3 TUTTI_TIMEOUT=5 TUTTI_LOG=off; [ $RANK = 1 ] || sleep 3";
    all_say(
        &mut start(&cluster, &[0, 1], network, "check", prelude)?,
        "rank 2 did not come before the timeout",
    )
}
