//! Data arrives whole, by the right path, and over poor links.

use anyhow::{Result, ensure};

use crate::job::{all_say, start};
use crate::namespaces::Cluster;
use crate::rank::DIRECT_BYTES;

/// Has a host drop 3 in 100 of the packets that reach it.
pub(crate) const LOSE: &str = "nft 'add table inet loss; add chain inet loss in { type filter hook input priority 0; }; \
                               add rule inet loss in iifname eth0 numgen random mod 100 < 3 counter drop'";
pub(crate) const SLOW_DOWN: &str = "tc qdisc add dev eth0 root tbf rate 400kbit burst 4k latency 400ms";

pub(crate) fn the_matrix_passes(network: &str) -> Result<()> {
    // Rank 0 is not where they meet.
    let cluster = Cluster::new(3)?;
    all_say(
        &mut start(&cluster, &[1, 0, 0, 2, 1], network, "matrix", "")?,
        "on hosts [0, 1, 1, 2, 0] are right",
    )
}

pub(crate) fn it_takes_the_chosen_interface(network: &str) -> Result<()> {
    // As in a container without /dev/infiniband, an RDMA device is listed that cannot be opened.
    let false_rdma = "mount --bind /sys/class/net /mnt; mount -t tmpfs none /sys/class
                      mkdir -p /sys/class/net /sys/class/infiniband/mlx5_0; mount --bind /mnt /sys/class/net";
    for (prelude, used, idle) in [
        ("export MASTER_ADDR=10.1.0.1", "ib0", "eth0"),
        ("export TUTTI_INTERFACE=^eth,lo", "ib0", "eth0"),
        ("", "eth0", "ib0"),
        (&format!("{false_rdma}; export TUTTI_INTERFACE=ib0"), "ib0", "eth0"),
        (false_rdma, "eth0", "ib0"),
    ] {
        let cluster = Cluster::new(2)?;
        all_say(&mut start(&cluster, &[0, 1], network, "check", prelude)?, "are right")?;
        let received = |interface| -> Result<u64> {
            Ok(cluster
                .run(1, &format!("cat /sys/class/net/{interface}/statistics/rx_bytes"))?
                .trim()
                .parse()?)
        };
        let bytes = [received(used)?, received(idle)?];
        ensure!(
            bytes[0] > 1 << 20 && bytes[1] < 1 << 16,
            "after `{prelude}`, {used} and {idle} carried {bytes:?}"
        );
    }
    Ok(())
}

/// Packets between two ranks of one host would pass its loopback interface.
pub(crate) fn a_host_keeps_its_own_data_off_the_network(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    let mut ranks = start(&cluster, &[0, 0, 1, 1], network, "go direct", "")?;
    let mut sent = |words| -> Result<Vec<usize>> {
        all_say(&mut ranks, words)?;
        let counts = cluster
            .run(1, "cat /sys/class/net/lo/statistics/tx_bytes /sys/class/net/eth0/statistics/tx_bytes")?;
        ranks.iter_mut().try_for_each(|rank| rank.tell("go on"))?;
        Ok(counts.lines().map(str::parse).collect::<Result<_, _>>()?)
    };
    let (before, after) = (sent("ready")?, sent("went direct")?);
    let [within, between] = [0, 1].map(|interface| after[interface] - before[interface]);
    // Ranks that wait long for each other ask after each other's health.
    ensure!(within < 4 << 10, "{within} bytes passed within a host");
    ensure!((DIRECT_BYTES..DIRECT_BYTES * 11 / 10).contains(&between), "{between} bytes left a host");
    all_say(&mut ranks, "are right")
}

pub(crate) fn lost_packets_change_nothing(network: &str) -> Result<()> {
    let cluster = Cluster::new(3)?;
    (0..cluster.hosts).try_for_each(|host| cluster.run(host, LOSE).map(drop))?;
    all_say(&mut start(&cluster, &[0, 1, 1, 2], network, "check", "")?, "are right")?;
    let has_lost_many = cluster.run(0, "nft list ruleset | grep 'packets [1-9][0-9]'").is_ok();
    ensure!(has_lost_many, "too few packets were dropped");
    Ok(())
}

/// Its sender has success and ends, long before the link has carried it.
pub(crate) fn a_last_message_outlives_its_sender(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    cluster.run(0, SLOW_DOWN)?;
    ["send and drop", "send and exit"].into_iter().try_for_each(|role| {
        start(&cluster, &[0, 1], network, role, "")?[1].expect("it has come whole").map(drop)
    })
}

/// The hosts send jumbo frames, and the switch drops them.
pub(crate) fn an_error_points_at_the_mtu(network: &str) -> Result<()> {
    let cluster = Cluster::new(2)?;
    cluster.switch.run(
        "ip link add name trunk0 up master eth0 type veth peer name trunk1; ip link set trunk1 up master island
         ip link set eth0-0 mtu 9000; ip link set eth0-1 mtu 9000 master island",
    )?;
    (0..2).try_for_each(|host| cluster.run(host, "ip link set eth0 mtu 9000 gso_max_segs 1").map(drop))?;
    all_say(&mut start(&cluster, &[0, 1], network, "survive", "export TUTTI_HOST_TIMEOUT=2")?, "the same MTU")
}
