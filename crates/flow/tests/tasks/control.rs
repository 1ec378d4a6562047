//! Loops and branches on values.

use tutti_flow::ErrorKind::{Failed, Refused};
use tutti_flow::{Config, Context, Data, Op, Place, Result};

use crate::kit::{self, Target, assert_error};

/// While n goes down, it adds 100 n times, and 1 if n is still not 0.
fn triangle(flow: &Context<'_>, place: Place, n: &Data<u32>, total: &Data<u32>) -> Result<()> {
    let add = |amount| kit::mix(flow, place, Target::Part(total.relaxed(Op::Sum)), false, amount, Vec::new());
    flow.while_nonzero(n, || {
        flow.repeat(n, || add(100))?;
        kit::decrement(flow, place, n)?;
        flow.if_nonzero(n, || add(1))
    })
}

pub(crate) fn loops_and_branches_nest_and_replay(place: Place) -> Result<()> {
    Context::run(|flow| {
        let (n, total) = (flow.empty::<u32>("n", 1), flow.empty::<u32>("total", 1));
        let recording = flow.record(|| triangle(flow, place, &n, &total))?;
        for (start, expected) in [(4, 1003), (0, 0), (1, 100)] {
            for is_recorded in [true, false] {
                kit::write(flow, Place::Host, &n, start).and(kit::write(flow, Place::Host, &total, 5000))?;
                if is_recorded { recording.replay() } else { triangle(flow, place, &n, &total) }?;
                assert_eq!((flow.fetch(&total)?, flow.fetch(&n)?), (vec![5000 + expected], vec![0]));
            }
        }
        Ok(())
    })
}

pub(crate) fn on_one_gpu_a_loop_is_one_graph(gpu: Place) -> Result<()> {
    Config::new().trace(true).run(|flow| {
        let (n, total) = (flow.empty::<u32>("n", 1), flow.empty::<u32>("total", 1));
        kit::write(flow, gpu, &n, 6).and_then(|()| triangle(flow, gpu, &n, &total))?;
        let on_the_host = kit::spans(flow)?.into_iter().filter(|span| span["pid"] == 1).count();
        assert_eq!((on_the_host, flow.fetch(&total)?), (0, vec![2105]));
        Ok(())
    })
}

pub(crate) fn bad_ones_are_refused(place: Place) -> Result<()> {
    let mut cell = [1];
    Context::run(|flow| {
        let (cell, pair, blank) =
            (flow.data("cell", &mut cell), flow.constant("pair", &[1, 2]), flow.empty::<u32>("blank", 1));
        let write = || kit::write(flow, place, &cell, 99);
        assert_error(flow.if_nonzero(&pair, write), Refused, "`pair` decides a loop or a branch");
        assert_error(flow.repeat(&blank, write), Refused, "`blank` is read, but was never written");
        assert_error(flow.while_nonzero(&flow.constant("one", &[1]), write), Refused, "would never end");
        assert_error(flow.if_nonzero(&cell, || write().and_then(|()| flow.wait())), Refused, "cannot wait");
        Ok(())
    })?;
    assert_eq!(cell, [1]);
    Ok(())
}

pub(crate) fn a_failure_ends_a_loop(place: Place) -> Result<()> {
    let mut apart = [0];
    let outcome = Context::run(|flow| {
        let n = flow.empty::<u32>("n", 1);
        let countdown = flow.record(|| {
            flow.while_nonzero(&n, || {
                kit::decrement(flow, place, &n)?;
                flow.task("check", n.read()).on_host(|n| if n[0] == 7 { Err("seven") } else { Ok(()) })
            })
        })?;
        kit::write(flow, place, &n, 9).and_then(|()| countdown.replay())?;
        assert_error(flow.fetch(&n), Failed, "while `n`");
        kit::write(flow, place, &n, 3).and_then(|()| countdown.replay())?;
        assert_eq!(flow.fetch(&n)?, [0]);
        kit::write(flow, place, &flow.data("apart", &mut apart), 5)
    });
    assert_error(outcome, Failed, "task `check`: seven");
    assert_eq!(apart, [5]);
    Ok(())
}

/// Each waits for the other in its body, as the loops of two ranks do.
pub(crate) fn loops_on_the_host_overlap(_: Place) -> Result<()> {
    let meeting = &kit::Meeting::default();
    Config::new().threads(2).run(|flow| {
        (0..2).try_for_each(|_| {
            flow.repeat(&flow.constant("once", &[1]), || {
                flow.task("meet", ()).on_host(|()| meeting.attend(2))
            })
        })
    })
}
