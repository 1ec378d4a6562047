//! Refusals, errors and panics.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use tutti_flow::ErrorKind::{Failed, OutOfMemory, Panicked, Refused};
use tutti_flow::{Config, Context, Op, Place, Reducer, Result};

use crate::kit::{self, Target, assert_error};

/// A panic that prints nothing.
fn give_up() {
    resume_unwind(Box::new("on purpose"))
}

pub(crate) fn bad_tasks_are_refused_by_name(place: Place) -> Result<()> {
    let (stranger, mut kept) = (Context::run(|flow| Ok(flow.empty::<u32>("stranger", 1)))?, [4]);
    Context::run(|flow| {
        let (blank, kept, fixed) =
            (flow.empty::<u32>("blank", 1), flow.data("kept", &mut kept), flow.constant("fixed", &[1u32]));
        macro_rules! refused {
            ($($accesses:expr => $kind:ident $words:literal;)*) => {$(
                assert_error(kit::call(flow.task("bad", $accesses), place, give_up), $kind, concat!("task `bad`: ", $words));
            )*};
        }
        refused! {
            (kept.write(), blank.read()) => Refused "`blank` is read, but was never written";
            blank.read_write() => Refused "`blank` is read, but was never written";
            (blank.write(), blank.read()) => Refused "`blank` is named twice";
            (kept.read(), vec![kept.reshaped([1, 1])?.relaxed(Op::Sum)]) => Refused "`kept` is named twice";
            (kept.write(), stranger.write()) => Refused "`stranger` is data of another context";
            fixed.write() => Refused "`fixed` is a constant";
            (kept.reduce(Op::Sum), blank.relaxed(Op::Average)) => Refused "`blank`: the operator `average` is not built in";
            (blank.relaxed(Op::Sum), kept.relaxed(Reducer::new("mine"))) => Refused "`kept`: the operator `mine` has no steps for";
            flow.empty::<f32>("real", 1).relaxed(Op::Xor) => Refused "`real`: the operator `xor` is not built in";
            flow.empty::<u32>("vast", [1 << 40; 3]).write() => Refused "`vast` has a shape that no memory can hold";
            (kept.write(), flow.empty::<u32>("huge", 1 << 56).write()) => OutOfMemory "`huge` needs 288230376151711744 bytes on";
            blank.read() => Refused "`blank` is read, but was never written";
        }
        assert_error(kept.reshaped([2, 2]), Refused, "`kept` has 1 elements");
        assert_error(
            flow.task("loop", kept.write()).parallel_for(2, |_, cell| *cell = 0),
            Refused,
            "`kept` is written, so its shape",
        );
        assert_error(
            flow.task("loop", ()).parallel_for([1 << 40; 2], |_, ()| ()),
            Refused,
            "too many indices",
        );
        assert!(
            flow.task("lost", kept.write())
                .on_gpu(999, |_, _| ())
                .unwrap_err()
                .to_string()
                .contains("task `lost`: ")
        );
        kit::mix(flow, place, Target::Whole(kept.read_write()), true, 0, vec![fixed.read(), fixed.read()])
    })?;
    assert_eq!(kept, [(4 * 31 * 17 + 1) * 17 + 1], "a refusal changes nothing");
    assert_error(Config::new().threads(0).run(|_| Ok(())), Refused, "at least one thread");
    Ok(())
}

pub(crate) fn a_failure_stops_only_its_dependants(place: Place) -> Result<()> {
    for (panics, failing) in [(false, place), (true, place), (false, Place::Host)] {
        let mut cells = [[7]; 5];
        let outcome = Context::run(|flow| {
            let [chained, summed, apart, healed, source] =
                cells.each_mut().map(|cell| flow.data("cell", cell));
            let (broken, token) = (flow.empty::<u32>("broken", 1), flow.token("token"));
            kit::call(
                flow.task("first", (broken.write(), token.write(), source.read())),
                failing,
                move || {
                    if panics { resume_unwind(Box::new("on purpose")) } else { Err(std::fmt::Error) }
                },
            )?;
            kit::call(flow.task("second", ()), place, || Err("a later failure"))?;
            kit::call(flow.task("stopped", token.read()), place, || std::process::abort() as ())?;
            kit::copy(flow, place, &chained, &broken)?;
            kit::mix(flow, place, Target::Part(summed.relaxed(Op::Sum)), false, 1, vec![chained.read()])?;
            kit::mix(flow, place, Target::Part(summed.relaxed(Op::Sum)), false, 1, Vec::new())?;
            assert!(
                flow.fetch(&chained)
                    .unwrap_err()
                    .to_string()
                    .starts_with("`cell` was not computed: task `first`")
            );

            kit::write(flow, place, &apart, 2)?;
            kit::write(flow, place, &source, 4)?;
            kit::write(flow, place, &broken, 3)?;
            kit::copy(flow, place, &healed, &broken)
        });
        let source = outcome.as_ref().err().and_then(|error| error.source());
        assert_eq!(source.is_some_and(|source| source.is::<std::fmt::Error>()), !panics);
        let (kind, words) = if panics {
            (Panicked, "task `first`: it panicked: on purpose")
        } else {
            (Failed, "task `first`: ")
        };
        assert_error(outcome, kind, words);
        assert_eq!(cells, [[7], [7], [2], [3], [4]]);
    }
    Ok(())
}

pub(crate) fn a_panic_in_a_drop_is_a_failure_too(place: Place) -> Result<()> {
    struct Bomb;
    impl Drop for Bomb {
        fn drop(&mut self) {
            give_up();
        }
    }
    let bomb = Bomb;
    let captured = Context::run(|flow| kit::call(flow.task("holds", ()), place, move || _ = &bomb));
    assert_error(captured, Panicked, "task `holds`");
    let thrown = Context::run(|flow| {
        kit::call(flow.task("throws", ()), place, || resume_unwind(Box::new(Bomb)) as ())
    });
    assert_error(thrown, Panicked, "task `throws`");
    Ok(())
}

pub(crate) fn a_panicking_submitter_still_waits(_: Place) -> Result<()> {
    let mut cell = [0];
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        Context::run(|flow| {
            flow.task("slow", flow.data("cell", &mut cell).relaxed(Op::Sum)).on_host(|mut part| {
                std::thread::sleep(Duration::from_millis(50));
                part[0] = 5;
            })?;
            give_up();
            Ok(())
        })
    }));
    assert!(outcome.is_err() && cell == [5]);
    Ok(())
}

pub(crate) fn a_failed_recording_changes_nothing(place: Place) -> Result<()> {
    let mut cell = [1];
    Context::run(|flow| {
        let cell = flow.data("cell", &mut cell);
        kit::mix(flow, place, Target::Part(cell.relaxed(Op::Sum)), false, 10, Vec::new())?;
        let earlier = flow.record(|| Ok(()))?;
        let after_a_task = |more: &dyn Fn() -> Result<()>| {
            flow.record(|| kit::write(flow, place, &cell, 99).and_then(|()| more()))
        };
        assert_error(after_a_task(&|| flow.wait()), Refused, "cannot wait while it records");
        assert_error(after_a_task(&|| flow.fetch(&cell).map(drop)), Refused, "cannot fetch");
        assert_error(after_a_task(&|| flow.record(|| Ok(())).map(drop)), Refused, "cannot record");
        assert_error(after_a_task(&|| earlier.replay()), Refused, "cannot replay");
        assert!(catch_unwind(AssertUnwindSafe(|| after_a_task(&|| resume_unwind(Box::new(()))))).is_err());
        if place != Place::Host {
            assert_error(
                after_a_task(&|| kit::call(flow.task("bad", cell.read()), place, give_up)),
                Panicked,
                "task `bad`",
            );
        }
        kit::mix(flow, place, Target::Part(cell.relaxed(Op::Sum)), false, 100, Vec::new())
    })?;
    assert_eq!(cell, [111]);
    Ok(())
}

pub(crate) fn a_failure_in_a_replay_stops_its_dependants(_: Place) -> Result<()> {
    let (mut total, mut round) = ([0], 0);
    let outcome = Context::run(|flow| {
        let total = flow.data("total", &mut total);
        let recording = flow.record(|| {
            let next = flow.empty::<u32>("next", 1);
            flow.task("count", next.write()).on_host(move |mut next| {
                round += 1;
                next[0] = round;
                if round == 3 { Err("the third") } else { Ok(()) }
            })?;
            flow.task("add", (next.read(), total.read_write()))
                .on_host(|(next, mut total)| total[0] += next[0])
        })?;
        (0..5).try_for_each(|_| recording.replay())
    });
    assert_error(outcome, Failed, "task `count`: the third");
    assert_eq!(total, [1 + 2]);
    Ok(())
}

pub(crate) fn the_error_names_the_memory_that_is_half_changed(_: Place) -> Result<()> {
    let (mut broken, mut stopped, mut healed, mut apart) = ([1, 2, 3], [4], [5], [6]);
    let outcome = Context::run(|flow| {
        let (broken, stopped) = (flow.data("broken", &mut broken), flow.data("stopped", &mut stopped));
        let (healed, apart) = (flow.data("healed", &mut healed), flow.data("apart", &mut apart));
        flow.task("half", (broken.read_write(), healed.write(), apart.read())).on_host(
            |(mut broken, ..)| {
                broken[0] = 99;
                Err("no more")
            },
        )?;
        kit::copy(flow, Place::Host, &stopped, &broken)?;
        kit::write(flow, Place::Host, &healed, 7)?;
        flow.if_nonzero(&flow.constant("never", &[0]), || kit::write(flow, Place::Host, &broken, 8))?;
        flow.wait()
    });
    assert_eq!(outcome.unwrap_err().spoiled_data(), ["broken", "stopped"]);
    assert_eq!((broken, stopped, healed, apart), ([99, 2, 3], [4], [7], [6]));
    Ok(())
}
