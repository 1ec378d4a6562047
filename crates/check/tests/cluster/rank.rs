//! What the ranks do. Each tells how it went in lines on its standard output.

use anyhow::Result;
use tutti::{Communicator, DType, Op};
use tutti_check::matrix::{self, Matrix};
use tutti_check::{Case, Collective, Rig, Team};

pub(crate) fn play(role: &str) -> Result<()> {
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
    let (before, comm) = (handlers()?, Communicator::from_env()?);
    anyhow::ensure!(handlers()? == before, "set-up has installed a signal handler");
    match role {
        "matrix" => {
            let cases = Matrix::default().cases(comm.size(), false, &[tutti_check::Scope::Stream], 0);
            let mut rig =
                Rig::new(Team(Some(&comm)), comm.size(), &[], matrix::arena_for(&cases, comm.size()))?;
            matrix::run(&mut rig, &cases, |flags, wrong| assert_eq!(wrong, 0, "{flags}"))?;
            rig.meet()?;
        }
        "survive" => {
            // SAFETY: the child only makes system calls. It ends when the test closes its input.
            unsafe {
                if libc::fork() == 0 {
                    libc::close(1);
                    libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            }
            let call = || comm.all_reduce_in_place(&mut vec![0f32; 1 << 20], Op::Sum);
            call()?;
            println!("working");
            let error = std::iter::repeat_with(call).find_map(Result::err);
            error.inspect(|error| println!("{:?} of {:?}: {error}", error.kind(), error.ranks()));
            return check(&comm.shrink()?);
        }
        _ => {}
    }
    check(&comm)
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
