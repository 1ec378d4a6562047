//! What code outside the graph sees of it.

use cudarc::driver::CudaContext;
use tutti_flow::ErrorKind::{Failed, Refused};
use tutti_flow::{Config, Context, Host, Op, Place, Result};

use crate::kit::{self, Target, assert_error};

pub(crate) fn frozen_data_is_lent_to_the_host(place: Place) -> Result<()> {
    let outcome = Context::run(|flow| {
        let [table, copy, broken] = ["table", "copy", "broken"].map(|name| flow.empty::<u32>(name, 3));
        flow.task("fill", table.write()).freeze(&Host, |mut view| {
            view.copy_from_slice(&[4, 5, 6]);
            assert_error(flow.fetch(&table), Refused, "`table` is frozen");
        })?;
        let overwrite = flow.record(|| kit::write(flow, place, &table, 1))?;
        flow.task("look", table.read()).freeze(&Host, |view| {
            assert_error(kit::write(flow, place, &table, 1), Refused, "`table` is frozen");
            assert_error(overwrite.replay(), Refused, "`table` is frozen");
            kit::copy(flow, place, &copy, &table)
                .and_then(|()| flow.fetch(&copy))
                .map(|copy| assert_eq!((&copy[..], &view[..]), (&[4, 5, 6][..], &[4, 5, 6][..])))
        })??;
        overwrite.replay()?;
        assert_eq!(flow.fetch(&table)?, [1, 2, 3]);
        kit::call(flow.task("bad", broken.write()), place, || Err("on purpose"))?;
        assert_error(
            flow.task("look", broken.read()).freeze(&Host, |_| unreachable!()),
            Failed,
            "on purpose",
        );
        kit::write(flow, place, &broken, 1)
    });
    assert_error(outcome, Failed, "on purpose");
    Ok(())
}

pub(crate) fn gpu_memory_is_borrowed_and_frozen(gpu: Place) -> Result<()> {
    let stream = CudaContext::new(0).and_then(|context| context.new_stream()).unwrap();
    let (mut memory, mut seen) = (stream.clone_htod(&[1u32, 2]).unwrap(), [0u32; 2]);
    Context::run(|flow| {
        let data = flow.gpu_data("memory", &stream, &mut memory)?;
        let grow = |place| kit::mix(flow, place, Target::Whole(data.read_write()), true, 0, Vec::new());
        grow(gpu).and_then(|()| grow(Place::Host))?;
        // SAFETY: both copies are within the view.
        flow.task("swap", data.read_write()).freeze(&stream, |view| unsafe {
            use cudarc::driver::result::{memcpy_dtoh_async, memset_d8_async};
            memcpy_dtoh_async(&mut seen, view.as_ptr() as u64, stream.cu_stream()).unwrap();
            memset_d8_async(view.as_ptr() as u64, 0, size_of::<u32>(), stream.cu_stream()).unwrap();
        })?;
        grow(gpu).and_then(|()| grow(Place::Host))
    })?;
    assert_eq!(
        (stream.clone_dtoh(&memory).unwrap(), seen),
        (vec![0, 2 * 31u32.pow(4)], [31 * 31, 2 * 31 * 31])
    );
    assert_error(
        Context::run(|flow| flow.gpu_data("host", &Host, &mut [0u32; 0][..]).map(drop)),
        Refused,
        "is host memory",
    );
    Ok(())
}

pub(crate) fn a_trace_has_a_track_for_each_place(place: Place) -> Result<()> {
    const NAME: &str = "say \"\\\n</script>";
    tutti::try_spawn(1, |comm| {
        Config::new().trace(true).run(|flow| {
            let data = flow.empty::<u32>("data", 1);
            kit::call(flow.task(NAME, data.write()), place, || ())?;
            flow.all_reduce(comm, Place::Host, &data, Op::Sum)?;
            let spans = kit::spans(flow)?;
            let found = Vec::from_iter(
                spans.iter().map(|span| (span["cat"].as_str().unwrap(), span["pid"].as_u64().unwrap())),
            );
            assert_eq!(
                found,
                if place == Place::Host {
                    &[("task", 1), ("collective", 1)][..]
                } else {
                    &[("task", 2), ("copy", 1), ("collective", 1)]
                }
            );
            assert!(
                spans[0]["name"] == NAME
                    && spans
                        .iter()
                        .all(|span| span["dur"].as_f64() >= Some(0.0) && span["ts"].as_f64() > Some(0.0))
            );
            Ok(())
        })
    })?;
    assert_error(Context::run(|flow| flow.trace()), Refused, "`Config::trace`");
    Ok(())
}
