//! What runs in order, and what at once.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tutti_flow::{Config, Context, ErrorKind, Op, Place, Result};

use crate::kit::{self, Meeting, Target, assert_error};

pub(crate) fn tokens_order_tasks(place: Place) -> Result<()> {
    let log = &Mutex::new(Vec::new());
    Config::new().threads(4).run(|flow| {
        let token = flow.token("turn");
        (0..600).try_for_each(|task| {
            let (turn, place) =
                (if task % 3 == 2 { token.write() } else { token.read() }, [place, Place::Host][task % 2]);
            kit::call(flow.task("log", turn), place, move || log.lock().unwrap().push(task))
        })
    })?;
    let mut log = log.lock().unwrap();
    // Only the two readers between writers may swap.
    log.chunks_mut(3).for_each(|round| round[..2].sort());
    assert!(log.iter().copied().eq(0..600), "{log:?}");
    Ok(())
}

pub(crate) fn independent_tasks_overlap(_: Place) -> Result<()> {
    let [writers, readers, relaxed]: [Meeting; 3] = Default::default();
    Config::new().threads(3).run(|flow| {
        let data: Vec<_> = (0..3).map(|_| flow.empty::<u32>("x", 1)).collect();
        data.iter().try_for_each(|own| flow.task("write", own.write()).on_host(|_| writers.attend(3)))?;
        flow.wait()?;
        (0..3).try_for_each(|_| flow.task("read", data[0].read()).on_host(|_| readers.attend(3)))?;
        flow.wait()?;
        // They wait neither for each other nor for the earlier value.
        flow.task("write", data[0].write()).on_host(|_| relaxed.attend(3))?;
        (0..2).try_for_each(|_| flow.task("add", data[0].relaxed(Op::Sum)).on_host(|_| relaxed.attend(3)))
    })
}

pub(crate) fn a_task_may_run_a_context(_: Place) -> Result<()> {
    let sum = AtomicUsize::new(0);
    let inner = || Context::run(|flow| flow.task("inner", ()).on_host(|()| _ = sum.fetch_add(1, SeqCst)));
    let middle = || Context::run(|flow| flow.task("middle", ()).on_host(|()| inner()));
    Context::run(|flow| (0..40).try_for_each(|_| flow.task("outer", ()).on_host(|()| middle())))?;
    assert_eq!(sum.into_inner(), 40);
    Ok(())
}

pub(crate) fn independent_tasks_take_different_streams(_: Place) -> Result<()> {
    let streams = &Mutex::new(HashSet::new());
    Context::run(|flow| {
        let chains: Vec<_> = (0..8).map(|_| flow.token("chain")).collect();
        (0..80).try_for_each(|task| {
            let note = move |stream: &tutti_flow::Stream, ()| {
                _ = streams.lock().unwrap().insert((task % 8, stream.raw().addr()))
            };
            flow.task("link", chains[task % 8].write()).on_gpu(0, note)
        })
    })?;
    let streams = streams.lock().unwrap();
    assert_eq!(
        (streams.len(), streams.iter().map(|(_, stream)| stream).collect::<HashSet<_>>().len()),
        (8, 8)
    );
    Ok(())
}

pub(crate) fn a_task_that_waits_for_the_host_holds_up_no_other(gpu: Place) -> Result<()> {
    let meeting = Meeting::default();
    Config::new().threads(2).run(|flow| {
        let [slow, late, other] = ["slow", "late", "other"].map(|name| flow.empty::<u32>(name, 2));
        flow.task("slow", slow.write()).on_host(|mut slow| {
            meeting.attend(2);
            slow.fill(5);
        })?;
        kit::copy(flow, gpu, &late, &slow)?;
        kit::write(flow, gpu, &other, 3)?;
        assert_eq!(flow.fetch(&other)?, [3, 6]);
        meeting.attend(2);
        assert_eq!(flow.fetch(&late)?, [5, 5]);
        Ok(())
    })
}

/// Contexts share spare events, and none may take one from another's capture.
pub(crate) fn threads_record_and_run_at_once(gpu: Place) -> Result<()> {
    let rounds = if kit::is_stand_in() { 40 } else { 400 };
    let play = |records: bool| {
        Context::run(|flow| {
            let source = flow.empty::<u32>("source", 1);
            let copies = [(); 8].map(|()| flow.empty::<u32>("copy", 1));
            for salt in 1..=rounds {
                let fan_out = || {
                    kit::write(flow, gpu, &source, salt)?;
                    copies.iter().try_for_each(|copy| kit::copy(flow, gpu, copy, &source))
                };
                if records { flow.record(fan_out)?.replay() } else { fan_out() }?;
            }
            copies.iter().map(|copy| flow.fetch(copy)).collect::<Result<Vec<_>>>()
        })
    };
    std::thread::scope(|scope| {
        for thread in [true, true, true, false].map(|records| scope.spawn(move || play(records))) {
            assert_eq!(thread.join().unwrap()?, [[rounds]; 8]);
        }
        Ok(())
    })
}

pub(crate) fn a_recording_runs_only_when_replayed(place: Place) -> Result<()> {
    let (mut value, calls) = ([1], AtomicUsize::new(0));
    Context::run(|flow| {
        let (value, input) = (flow.data("value", &mut value), flow.empty::<u32>("input", 1));
        let recording = flow.record(|| {
            kit::call(flow.task("count", ()), place, || _ = calls.fetch_add(1, SeqCst))?;
            kit::mix(flow, place, Target::Whole(value.read_write()), true, 0, vec![input.read()])
        })?;
        assert_error(recording.replay(), ErrorKind::Refused, "`input` is read, but was never written");
        assert_eq!(flow.fetch(&value)?, [1]);
        [2, 3, 4].into_iter().try_for_each(|salt| {
            kit::write(flow, Place::Host, &input, salt).and_then(|()| recording.replay())
        })
    })?;
    let expected = [2, 3, 4].into_iter().fold(1, |value, input| value * 31 * 17 + input);
    assert_eq!((value, calls.into_inner()), ([expected], if place == Place::Host { 3 } else { 1 }));
    Ok(())
}

pub(crate) fn the_picture_has_names_and_edges(place: Place) -> Result<()> {
    let dot = Config::new().draw(true).run(|flow| {
        let (x, sum) = (flow.empty::<u32>("the \"x\"", 1), flow.empty::<u32>("sum", 1));
        kit::call(flow.task("fill", x.write()), place, || ())?;
        (0..2)
            .try_for_each(|_| kit::call(flow.task("add", (x.read(), sum.relaxed(Op::Sum))), place, || ()))?;
        flow.task("print", (sum.read(), x.write())).on_host(|_| ())?;
        flow.dot()
    })?;
    let lines = |mark| {
        dot.lines()
            .filter(move |line| line.contains(mark))
            .map(|line| line.trim().split(", ").next().unwrap())
    };
    let nodes = [
        format!("fill\\non {place}"),
        format!("add\\non {place}"),
        "sum".into(),
        format!("add\\non {place}"),
        "print\\non the host".into(),
    ];
    assert!(
        lines("shape=")
            .eq(nodes.iter().enumerate().map(|(at, label)| format!("n{} [label=\"{label}\"", at + 1))),
        "{dot}"
    );
    let x = "the \\\"x\\\"";
    let edges = [(1, 2, x), (2, 3, "sum"), (1, 4, x), (4, 3, "sum"), (3, 5, "sum"), (2, 5, x), (4, 5, x)];
    assert!(
        lines("->").eq(edges.map(|(from, to, label)| format!("n{from} -> n{to} [label=\"{label}\""))),
        "{dot}"
    );
    assert_error(Context::run(Context::dot), ErrorKind::Refused, "Config::draw");
    Ok(())
}
