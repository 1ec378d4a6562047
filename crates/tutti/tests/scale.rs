//! Jobs of many real ranks: processes of eight threads, each of which poses as a host.

use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tutti::{Config, Network, Op, UniqueId};

const THREADS: usize = 8;
/// Gives a child its host, the number of hosts, and the job's id.
const PLACE: &str = "SCALE_PLACE";

fn run_rank(id: &UniqueId, rank: usize, size: usize) -> tutti::Result<Duration> {
    let config = Config::new().network(Network::Tcp).timeout(Duration::from_secs(240));
    let start = Instant::now();
    let comm = config.host_id((rank / THREADS) as u64).join(id, rank, size)?;
    comm.barrier()?;
    let set_up = start.elapsed();

    let mut sums = Vec::from_iter((0..3000).map(|index| index + rank));
    comm.all_reduce_in_place(&mut sums, Op::Sum)?;
    assert!(sums.into_iter().eq((0..3000).map(|index| index * size + size * (size - 1) / 2)));
    let (given, mut taken) = (Vec::from_iter((0..size).map(|to| rank * size + to)), vec![usize::MAX; size]);
    comm.all_to_all(&given, &mut taken)?;
    assert!(taken.iter().copied().eq((0..size).map(|from| from * size + rank)));
    comm.gather(&[rank], &mut taken, size - 1)?;
    assert!(rank != size - 1 || taken.iter().copied().eq(0..size));
    comm.scatter(&given, &mut taken[..1], 9)?;
    assert_eq!(taken[0], 9 * size + rank);

    // With a connection for each pair, a process would have several for each rank of the job.
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
    assert!(descriptors < 1024, "{descriptors} descriptors");
    comm.barrier().map(|()| set_up)
}

/// Prints the milliseconds of its slowest set-up, and the KiB that it has had resident.
fn run_host(place: &str) {
    let [host, hosts, id] = Vec::from_iter(place.split(' '))[..] else { panic!("{place}") };
    let [first, size] = [host, hosts].map(|number| number.parse::<usize>().unwrap() * THREADS);
    let id: UniqueId = id.parse().unwrap();
    let ranks =
        Vec::from_iter((first..first + THREADS).map(|rank| thread::spawn(move || run_rank(&id, rank, size))));
    let slowest = ranks.into_iter().map(|rank| rank.join().unwrap().unwrap()).max().unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    println!("\nfigures {} {}", slowest.as_millis(), peak.unwrap());
}

fn run_job(test: &str, hosts: usize) {
    if let Ok(place) = std::env::var(PLACE) {
        return run_host(&place);
    }
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let id = UniqueId::at(&address.to_string()).unwrap();
    let start = |host| {
        let mut command = Command::new("sh");
        command.args(["-c", "ulimit -Sn 1024 && exec \"$@\"", "sh"]).arg(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--include-ignored", "--nocapture"]);
        command.env(PLACE, format!("{host} {hosts} {id}")).stdout(Stdio::piped()).spawn().unwrap()
    };
    let outputs =
        Vec::from_iter((0..hosts).map(start)).into_iter().map(|child| child.wait_with_output().unwrap());
    let mut most = [0u64; 2];
    for output in Vec::from_iter(outputs) {
        assert!(output.status.success());
        let text = String::from_utf8(output.stdout).unwrap();
        let figures = text.lines().find_map(|line| line.strip_prefix("figures ")).unwrap().split(' ');
        most.iter_mut().zip(figures).for_each(|(most, figure)| *most = (*most).max(figure.parse().unwrap()));
    }
    println!(
        "{} ranks: set-up took {} ms, and a process at most {} MiB",
        hosts * THREADS,
        most[0],
        most[1] >> 10
    );
}

#[test]
fn a_hundred_ranks() {
    run_job("a_hundred_ranks", 13);
}

#[test]
#[ignore = "it keeps two cores busy for half a minute"]
fn a_thousand_ranks() {
    run_job("a_thousand_ranks", 128);
}
