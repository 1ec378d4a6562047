//! Collectives as tasks, with a context on each of several threads.

use std::error::Error;

use tutti::{Communicator, Group};
use tutti_flow::{Config, Context, ErrorKind, Op, Place, Result};

use crate::kit::{self, Meeting, Target, assert_error};

fn on_ranks<R: Send>(
    ranks: usize,
    place: Place,
    body: impl Fn(&Communicator) -> Result<R> + Sync,
) -> Result<Vec<Result<R>>> {
    if let Place::Gpu(gpu) = place {
        // Loading could wait for a rank's kernel.
        ["stir", "blend"].into_iter().try_for_each(|name| kit::kernel(gpu, name).map(drop))?;
    }
    Ok(tutti::Config::new().timeout(std::time::Duration::from_secs(60)).spawn(ranks, |comm| {
        if let Place::Gpu(gpu) = place {
            comm.attach(gpu)?;
        }
        Ok(body(comm))
    })?)
}

pub(crate) fn they_join_the_flow_of_data(place: Place) -> Result<()> {
    const LEN: usize = 1000;
    let mut expected = [1, 2].map(|salt| (1..=LEN as u32).map(|at| salt * at).collect::<Vec<_>>());
    for _ in 0..4 {
        expected.iter_mut().zip([5, 6]).for_each(|(own, salt)| kit::mixed(own, true, salt, [].into_iter()));
        let sum: Vec<_> = expected[0].iter().zip(&expected[1]).map(|(a, b)| a.wrapping_add(*b)).collect();
        expected.swap(0, 1);
        expected.iter_mut().for_each(|own| kit::mixed(own, true, 0, [&sum[..]].into_iter()));
    }

    let results = on_ranks(2, place, |comm| {
        let (rank, mut own) = (comm.rank(), vec![0; LEN]);
        Context::run(|flow| {
            let own = flow.data("own", &mut own);
            let step = || {
                let (sum, passed) = (flow.empty::<u32>("sum", LEN), flow.empty::<u32>("passed", LEN));
                // The ranks compute at different places, so their collectives become ready at different times.
                kit::mix(
                    flow,
                    [place, Place::Host][rank],
                    Target::Whole(own.read_write()),
                    true,
                    5 + rank as u32,
                    Vec::new(),
                )?;
                kit::copy(flow, place, &sum, &own)?;
                flow.all_reduce(comm, place, &sum, Op::Sum)?;
                flow.task("swap", (own.read(), passed.write())).collective(
                    comm,
                    place,
                    move |peers, (own, mut passed)| {
                        let mut group = Group::new();
                        peers.call_in(&mut group).send(&own, 1 - rank)?;
                        peers.call_in(&mut group).receive(&mut passed, 1 - rank)?;
                        group.launch()
                    },
                )?;
                kit::mix(flow, place, Target::Whole(passed.read_write()), true, 0, vec![sum.read()])?;
                kit::copy(flow, place, &own, &passed)
            };
            kit::write(flow, place, &own, 1 + rank as u32)?;
            let recording = flow.record(step)?;
            step().and_then(|()| recording.replay()).and_then(|()| recording.replay()).and_then(|()| step())
        })?;
        Ok(own)
    })?;
    assert!(results.into_iter().collect::<Result<Vec<_>>>()? == expected);
    Ok(())
}

/// Rank 1 makes its call only after rank 0, whose own call is under way, has dropped a recording and run the task behind that.
pub(crate) fn dropping_a_recording_does_not_wait_for_them(place: Place) -> Result<()> {
    let has_dropped = Meeting::default();
    let outcomes = on_ranks(2, place, |comm| {
        let mut sum = [0u32; 4];
        Config::new().threads(1).run(|flow| {
            let (sum, other) = (flow.data("sum", &mut sum), flow.empty::<u32>("other", 4));
            kit::write(flow, place, &sum, 1)?;
            let recording = flow.record(|| kit::write(flow, place, &other, 1))?;
            recording.replay()?;
            flow.wait()?;
            comm.barrier()?;
            if comm.rank() == 1 {
                has_dropped.attend(2);
                return flow.all_reduce(comm, place, &sum, Op::Sum);
            }
            flow.all_reduce(comm, place, &sum, Op::Sum)?;
            // The kernel gets time to start, and then the drop, which runs on the pool.
            let pause = || std::thread::sleep(std::time::Duration::from_millis(200));
            pause();
            drop(recording);
            pause();
            flow.task("behind the drop", ()).on_host(|()| has_dropped.attend(2))
        })?;
        Ok(sum)
    })?;
    assert_eq!(outcomes.into_iter().collect::<Result<Vec<_>>>()?, [[2, 4, 6, 8]; 2]);
    Ok(())
}

/// Nothing waits, so some collective is always under way. Only the stand-in tells how many graphs there are.
pub(crate) fn dropping_recordings_between_them_leaks_no_graph(place: Place) -> Result<()> {
    const ROUNDS: u32 = 150;
    // SAFETY: that is the function's signature in the stand-in's `graph.cpp`.
    let count = unsafe { cudarc::driver::sys::culib().get::<extern "C" fn() -> u64>("stand_in_graphs") };
    let outcomes = on_ranks(2, place, |comm| {
        let (mut sum, mut most_graphs) = ([0u32], 0);
        Context::run(|flow| {
            let (sum, other) = (flow.data("sum", &mut sum), flow.empty::<u32>("other", 1));
            kit::write(flow, place, &sum, 1 + comm.rank() as u32)?;
            for _ in 0..ROUNDS {
                flow.all_reduce(comm, place, &sum, Op::Max)?;
                flow.record(|| kit::copy(flow, place, &other, &sum))?.replay()?;
                assert_eq!(flow.fetch(&other)?, [2]);
                most_graphs = count.as_ref().map_or(0, |count| count()).max(most_graphs);
            }
            Ok(())
        })?;
        Ok((sum, most_graphs))
    })?;
    for (sum, most_graphs) in outcomes.into_iter().collect::<Result<Vec<_>>>()? {
        assert!(sum == [2] && most_graphs < u64::from(ROUNDS), "{sum:?}, with {most_graphs} graphs at once");
    }
    Ok(())
}

/// Rank 1 makes its call only after rank 0 has run a task that it submitted after its own.
pub(crate) fn they_overlap_with_work_on_a_pool_of_one(place: Place) -> Result<()> {
    let [has_begun, has_worked]: [Meeting; 2] = Default::default();
    let outcomes = on_ranks(2, place, |comm| {
        if comm.rank() == 1 {
            has_worked.attend(2);
            return Ok(comm.barrier()?);
        }
        Config::new().threads(1).run(|flow| {
            flow.task("barrier", ()).collective(comm, place, |peers, ()| {
                has_begun.attend(2);
                peers.call().barrier()
            })?;
            has_begun.attend(2);
            flow.task("work", ()).on_host(|()| has_worked.attend(2))
        })
    })?;
    outcomes.into_iter().collect()
}

pub(crate) fn a_stopped_one_frees_its_peers(place: Place) -> Result<()> {
    let all_are_done = Meeting::default();
    let mut outcomes = on_ranks(2, place, |comm| {
        let outcome = Context::run(|flow| {
            let (gradient, fails) = (flow.empty::<u32>("gradient", 4), comm.rank() == 1);
            kit::call(flow.task("backward", gradient.write()), place, move || {
                if fails { Err("no data") } else { Ok(()) }
            })?;
            flow.all_reduce(comm, place, &gradient, Op::Sum)
        });
        // So it is not the drop of a communicator that ends the wait.
        all_are_done.attend(2);
        outcome
    })?;
    assert_error(outcomes.remove(1), ErrorKind::Failed, "task `backward`: no data");
    let error = outcomes.remove(0).unwrap_err();
    let cause = error.source().and_then(|source| source.downcast_ref::<tutti::Error>()).unwrap();
    assert!(cause.kind() == tutti::ErrorKind::Aborted && cause.ranks() == [1], "{error}");
    Ok(())
}

pub(crate) fn a_mismatch_surfaces_and_writes_nothing_back(place: Place) -> Result<()> {
    let outcomes = on_ranks(2, place, |comm| {
        let mut result = [7];
        let outcome = Context::run(|flow| {
            let (values, result) =
                (flow.empty::<u32>("values", 1 + comm.rank()), flow.data("result", &mut result));
            let elsewhere = flow.all_reduce(comm, Place::Gpu(77), &values, Op::Sum);
            assert_error(elsewhere, ErrorKind::Refused, "is not attached to GPU 77");
            kit::write(flow, place, &values, 1)?;
            flow.all_reduce(comm, place, &values, Op::Sum)?;
            kit::copy(flow, place, &result, &values)
        });
        assert_eq!(result, [7]);
        outcome
    })?;
    for error in outcomes.into_iter().map(Result::unwrap_err) {
        let cause = error.source().and_then(|source| source.downcast_ref::<tutti::Error>());
        assert_eq!(cause.map(tutti::Error::kind), Some(tutti::ErrorKind::Mismatch), "{error}");
    }
    Ok(())
}

pub(crate) fn one_context_makes_them_among_its_own_gpus(_: Place) -> Result<()> {
    let comms = tutti::Config::new().timeout(std::time::Duration::from_secs(60)).on_devices(&[0, 1])?;
    let mut values = [1, 10].map(|salt| Vec::from_iter((0..100u32).map(|at| salt * at)));
    Context::run(|flow| {
        let ranks = comms.iter().zip(&mut values).enumerate();
        ranks.into_iter().try_for_each(|(gpu, (comm, own))| {
            flow.all_reduce(comm, Place::Gpu(gpu), &flow.data("own", own), Op::Sum)
        })
    })?;
    assert_eq!(values, [0, 1].map(|_| Vec::from_iter((0..100).map(|at| 11 * at))));
    Ok(())
}

pub(crate) fn one_context_refuses_two_ranks_at_one_place(place: Place) -> Result<()> {
    let comms = match place {
        Place::Gpu(gpu) => Communicator::on_devices(&[gpu, gpu])?,
        _ => Communicator::local(2)?,
    };
    let mut values = [[1u32; 4]; 2];
    let outcome = Context::run(|flow| {
        let [first, second] = values.each_mut().map(|own| flow.data("own", own));
        flow.task("nothing", first.read()).collective(&comms[0], place, |_, _| Ok(()))?;
        flow.all_reduce(&comms[1], place, &second, Op::Sum)
    });
    assert_error(outcome, ErrorKind::Refused, "ranks 0 and 1 would wait for each other");
    Ok(())
}
