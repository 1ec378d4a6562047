//! What the ranks do. Each tells how it went in lines on its standard output.

use std::io::stdin;

use anyhow::{Context, Result, ensure};
use tutti::{Communicator, DType, Error, ErrorKind, Op, Protocol, UniqueId};
use tutti_check::matrix::{self, Matrix};
use tutti_check::{Case, Collective, Kind, Rig, Team};

/// Names what a child does.
pub(crate) const ROLE: &str = "CLUSTER_ROLE";
/// The user that it becomes.
pub(crate) const USER: &str = "CLUSTER_USER";

pub(crate) fn play(role: &str) -> Result<()> {
    if let Ok(user) = std::env::var(USER) {
        // SAFETY: it takes no pointer.
        ensure!(unsafe { libc::setuid(user.parse()?) } == 0, "it cannot become user {user}");
    }
    let handlers = || {
        Ok::<_, std::io::Error>(
            std::fs::read_to_string("/proc/self/status")?
                .lines()
                .find(|line| line.starts_with("SigCgt"))
                .map(str::to_owned),
        )
    };
    // The C library takes signals of its own with the first thread.
    let _ = std::thread::spawn(|| ()).join();
    let (before, comm) = (handlers()?, join()?);
    ensure!(handlers()? == before, "set-up has installed a signal handler");
    match role {
        "matrix" => {
            let cases = Matrix::default().cases(comm.size(), false, &[tutti_check::Scope::Stream], 0);
            let mut rig =
                Rig::new(Team(Some(&comm)), comm.size(), &[], matrix::arena_for(&cases, comm.size()))?;
            matrix::run(&mut rig, &cases, |flags, wrong| assert_eq!(wrong, 0, "{flags}"))?;
            rig.meet()?;
        }
        "survive" => return check(&survive(&comm)?),
        "retry" => {
            work(|| comm.barrier())?;
            comm.shrink().err().inspect(tell);
            stdin().lines().next();
            return check(&comm.shrink()?);
        }
        "shrink when told" => return shrink_when_told(comm),
        "shrink until it works" => {
            comm.barrier()?;
            wait_until_told();
            return shrink_until_it_works(comm);
        }
        "shrink before any call" => {
            wait_until_told();
            return shrink_until_it_works(comm);
        }
        "duplicate and shrink" => {
            comm.barrier()?;
            wait_until_told();
            return shrink_until_it_works(comm.duplicate()?);
        }
        "persist" => return persist(comm),
        "duplicate" => return work(|| comm.duplicate()?.all_reduce_in_place(&mut [0; 4], Op::Sum)),
        "go direct" => go_direct(&comm)?,
        "wait" => work_until_told(&comm)?,
        "send and drop" => return transfer(&comm),
        "send and exit" => transfer(&comm).map(|()| std::process::exit(0))?,
        _ => {}
    }
    check(&comm)
}

/// With a `PLACE`, rank 0 prints an id, and each rank reads it.
fn join() -> Result<Communicator> {
    let Ok(place) = std::env::var("PLACE") else { return Ok(Communicator::from_env()?) };
    let (rank, size) = place.split_once(' ').context("no size")?;
    if rank == "0" {
        println!("{}", UniqueId::new()?);
    }
    let id = stdin().lines().next().context("no id")??;
    Ok(Communicator::join(&id.parse()?, rank.parse()?, size.parse()?)?)
}

fn tell(error: &Error) {
    println!("{:?} of {:?}: {error}", error.kind(), error.ranks());
}

/// Repeats a call until it fails.
fn work(call: impl Fn() -> tutti::Result<()>) -> Result<()> {
    call()?;
    println!("working");
    std::iter::repeat_with(call).find_map(Result::err).inspect(tell);
    Ok(())
}

fn survive(comm: &Communicator) -> Result<Communicator> {
    // SAFETY: the child only makes system calls. It ends when the test closes its input.
    unsafe {
        if libc::fork() == 0 {
            libc::close(1);
            libc::read(0, [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
    }
    work(|| comm.all_reduce_in_place(&mut vec![0f32; 1 << 20], Op::Sum))?;
    match comm.shrink() {
        Err(error) if error.kind() == ErrorKind::NoQuorum => {
            tell(&error);
            Ok(comm.shrink_without(error.ranks())?)
        }
        shrunk => Ok(shrunk?),
    }
}

/// Shrinks after each failure, until that has left somebody out.
fn persist(mut comm: Communicator) -> Result<()> {
    let (size, call) =
        (comm.size(), |comm: &Communicator| comm.all_reduce_in_place(&mut vec![0f32; 1 << 18], Op::Sum));
    call(&comm)?;
    println!("working");
    for _ in 0..4 {
        while comm.size() == size && call(&comm).is_ok() {}
        comm = if comm.size() == size { comm.shrink()? } else { comm };
    }
    call(&comm).map(|()| println!("{} ranks are left", comm.size())).context("it shrinks for ever")
}

/// For each line that it reads, it shrinks and makes one call.
fn shrink_when_told(mut comm: Communicator) -> Result<()> {
    comm.barrier()?;
    println!("working");
    for _ in stdin().lines() {
        match comm.shrink().map(|shrunk| comm = shrunk).and_then(|()| comm.barrier()) {
            Ok(()) => println!("{} ranks go on", comm.size()),
            Err(error) => tell(&error),
        }
    }
    Ok(())
}

fn wait_until_told() {
    println!("working");
    stdin().lines().next();
}

/// Shrinks until a call works, or a shrink is refused. Old connections can carry a shrink whose new ones are then refused.
fn shrink_until_it_works(mut comm: Communicator) -> Result<()> {
    let outcome = (0..4).find_map(|_| match comm.shrink().map(|shrunk| comm = shrunk) {
        Ok(()) => comm.barrier().ok().map(|()| format!("{} ranks go on", comm.size())),
        Err(error) if matches!(error.kind(), ErrorKind::NoQuorum | ErrorKind::LeftOut) => {
            Some("it may not go on".to_owned())
        }
        Err(error) => Some(error.to_string()),
    });
    println!("{}", outcome.context("it shrinks for ever")?);
    stdin().lines().next();
    Ok(())
}

/// Makes calls until any rank reads a line.
fn work_until_told(comm: &Communicator) -> Result<()> {
    let (reader, mut is_told) = (std::thread::spawn(|| stdin().lines().next()), [0]);
    comm.barrier()?;
    println!("working");
    while is_told == [0] {
        is_told = [u8::from(reader.is_finished())];
        comm.all_reduce_in_place(&mut is_told, Op::Max)?;
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    Ok(())
}

/// The size of the sum in [`go_direct`].
pub(crate) const DIRECT_BYTES: usize = 8 << 20;

/// Sums symmetric buffers, and trades as much with the other rank of its host. It waits for a line before and after.
fn go_direct(comm: &Communicator) -> Result<()> {
    let pause = |words| (println!("{words}"), stdin().lines().next());
    let mut rig = Rig::new(Team(Some(comm)), comm.size(), &[], 3 * DIRECT_BYTES)?;
    let trial = rig.load(Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, DIRECT_BYTES / 4) })?;
    let (mate, mut theirs) = (comm.rank() ^ 1, vec![u8::MAX; DIRECT_BYTES]);
    pause("ready");
    let route = rig.run(&trial)?;
    comm.send_receive(&vec![comm.rank() as u8; DIRECT_BYTES], mate, &mut theirs, mate)?;
    ensure!(
        route.protocol == Protocol::Direct && theirs.iter().all(|byte| usize::from(*byte) == mate),
        "{route:?}"
    );
    pause("went direct");
    rig.meet()
}

/// It is small enough for its send to complete early.
fn transfer(comm: &Communicator) -> Result<()> {
    let (message, mut received) = (Vec::from_iter((0..15_000u32).map(|index| index + 1)), vec![0u32; 15_000]);
    comm.barrier()?;
    if comm.rank() == 0 {
        return Ok(comm.send(&message, 1)?);
    }
    comm.receive(&mut received, 0)?;
    ensure!(received == message, "it has come damaged");
    println!("it has come whole");
    Ok(())
}

fn check(comm: &Communicator) -> Result<()> {
    let mut rig = Rig::new(Team(Some(comm)), comm.size(), &[], 16 << 20)?;
    rig.comms = vec![comm.duplicate()?];
    for (&collective, count) in
        Collective::two_sided().iter().flat_map(|collective| [(collective, 3), (collective, 100_001)])
    {
        rig.check(Case { collective, ..Case::sum(DType::BF16, count) })?;
    }
    rig.meet()?;
    let parents: Vec<_> = (0..comm.size()).map(|rank| comm.parent_rank(rank).unwrap_or(rank)).collect();
    let hosts: Vec<_> = (0..comm.size()).filter_map(|rank| comm.host_of(rank)).collect();
    println!("ranks {parents:?} on hosts {hosts:?} are right");
    Ok(())
}
