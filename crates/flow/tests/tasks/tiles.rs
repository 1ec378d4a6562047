//! Tiles, and loops over boxes.

use tutti_flow::ErrorKind::{Failed, Panicked, Refused};
use tutti_flow::{Config, Context, Grid, Op, Place, Result};

use crate::kit::{self, Target, assert_error};

pub(crate) fn they_overlap(_: Place) -> Result<()> {
    let (mut cells, meeting) = ([0; 12], &kit::Meeting::default());
    Config::new().threads(4).run(|flow| {
        let tiles = flow.data("cells", &mut cells).reshaped([3, 4])?.tiles([2, 3])?;
        tiles.iter().zip(1..).try_for_each(|(tile, mark)| {
            flow.task("mark", tile.write()).on_host(move |mut tile| {
                meeting.attend(4);
                (0..tile.shape()[0]).for_each(|row| tile.row_mut(row).fill(mark));
            })
        })
    })?;
    assert_eq!(cells, [1, 1, 1, 2, 1, 1, 1, 2, 3, 3, 3, 4]);
    Ok(())
}

pub(crate) fn a_box_leaves_the_rest_alone(place: Place) -> Result<()> {
    const SOURCE: &str =
        "__device__ void body(size_t i, size_t j, View<unsigned> y) { y(i, j) = 10 * i + j; }";
    let mut cells = [7; 20];
    Context::run(|flow| {
        let tile = flow.data("cells", &mut cells).reshaped([4, 5])?.tile([1..4, 1..5])?;
        let task = flow.task("mark", tile.write());
        match place {
            Place::Host => task.parallel_for([1..3, 2..4], |[i, j], y| *y = (10 * i + j) as u32),
            // SAFETY: each index writes its own element.
            Place::Gpu(gpu) => unsafe { task.parallel_for_cuda(gpu, [1..3, 2..4], SOURCE, ()) },
        }
    })?;
    assert_eq!(cells, [7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 12, 13, 7, 7, 7, 22, 23]);
    Ok(())
}

pub(crate) fn an_index_needs_all_dimensions(_: Place) -> Result<()> {
    let run = |body: fn(tutti_flow::View<'_, u32>) -> u32| {
        Context::run(|flow| {
            let tile = flow.constant("cells", &[0; 12]).reshaped([3, 4])?.tile([0..2, 0..3])?;
            flow.task("look", tile.read()).on_host(move |view| _ = body(view))
        })
    };
    assert_error(
        run(|view| *view.at(1)),
        Panicked,
        "the index [1] has too few dimensions for the shape [2, 3, 1]",
    );
    assert_error(run(|view| *view.at([0, 3])), Panicked, "outside the shape");
    assert_error(run(|view| view[3]), Panicked, "use `at` or `row`");
    let beyond = Context::run(|flow| {
        flow.task("look", flow.constant("cells", &[0u32; 9]).read().halo(1))
            .parallel_for(3..5, |at, view| _ = *view.at(at + 2))
    });
    assert_error(beyond, Panicked, "the index [6] is outside [2..6");
    Ok(())
}

pub(crate) fn bad_ones_are_refused(place: Place) -> Result<()> {
    Context::run(|flow| {
        let data = flow.empty::<u32>("cells", [4, 6]);
        let [left, middle] = [data.tile([0..4, 0..3])?, data.tile([0..4, 2..4])?];
        assert_error(data.tile([0..5, 0..1]), Refused, "it does not have the indices [0..5");
        assert_error(data.tile(0..2), Refused, "cannot have only 1 of its dimensions");
        assert_error(data.tiles([0, 1]), Refused, "cannot be cut");
        assert_error(left.reshaped(12), Refused, "is a tile");
        kit::write(flow, place, &left, 1)?;
        assert_error(
            kit::call(
                flow.task("bad", (data.reduce(Op::Sum), data.tile([0..0, 0..0])?.read())),
                place,
                || (),
            ),
            Refused,
            "named twice",
        );
        assert_error(
            kit::call(flow.task("bad", middle.read()), place, || ()),
            Refused,
            "part of it was never written",
        );
        assert_error(
            kit::call(flow.task("bad", data.relaxed(Op::Sum)), place, || ()),
            Refused,
            "part of it was never written",
        );
        assert_error(
            kit::call(flow.task("bad", left.relaxed(Op::Sum)), place, || ()),
            Refused,
            "must be whole",
        );
        assert_error(
            kit::call(flow.task("bad", (left.read(), middle.write())), place, || ()),
            Refused,
            "named twice",
        );
        assert_error(
            kit::write(flow, place, &data.reshaped(24)?.tile(0..3)?, 1),
            Refused,
            "in another shape",
        );
        assert_error(
            flow.task("bad", data.write()).parallel_for([0..5, 0..1], |_, _| ()),
            Refused,
            "does not have the indices",
        );
        assert_error(
            flow.task("bad", data.tile([0..4, 0..1])?.write()).parallel_for(4, |_, _| ()),
            Refused,
            "only 1 of its dimensions",
        );
        for (grid, words) in [
            (Grid::new([]), "needs a place"),
            (Grid::new([place]).cyclic(1), "5000 parts"),
            (Grid::new([Place::Host]), "no body for the host"),
        ] {
            // SAFETY: it is refused.
            assert_error(
                unsafe { flow.task("bad", ()).parallel_for_cuda_on(&grid, 5000, "", ()) },
                Refused,
                words,
            );
        }
        Ok(())
    })
}

pub(crate) fn a_failure_spoils_only_its_own(place: Place) -> Result<()> {
    let mut cells = [9; 3];
    let outcome = Context::run(|flow| {
        let tiles = flow.data("cells", &mut cells).tiles(1)?;
        kit::call(flow.task("bad", tiles[0].write()), place, || Err("on purpose"))?;
        kit::mix(flow, place, Target::Whole(tiles[1].read_write()), true, 1, Vec::new())?;
        kit::copy(flow, place, &tiles[2], &tiles[0])?;
        assert!(flow.fetch(&tiles[2]).is_err());
        Ok(())
    });
    assert_eq!(outcome.as_ref().unwrap_err().spoiled_data(), ["cells"]);
    assert_error(outcome, Failed, "on purpose");
    assert_eq!(cells, [9, 9 * 31 + 1, 9]);
    Ok(())
}

pub(crate) fn a_collective_gets_one_end_to_end(place: Place) -> Result<()> {
    let results = tutti::try_spawn(2, |comm| -> Result<_> {
        if let Place::Gpu(gpu) = place {
            kit::kernel(gpu, "stir").and(kit::kernel(gpu, "blend"))?;
            comm.attach(gpu)?;
        }
        let mut cells = [0; 6];
        Context::run(|flow| {
            let cells = flow.data("cells", &mut cells).reshaped([3, 2])?;
            kit::write(flow, place, &cells, 1 + comm.rank() as u32)?;
            flow.all_reduce(comm, place, &cells.tile([0..3, 1..2])?, Op::Sum)
        })?;
        Ok(cells)
    })?;
    assert_eq!(results, [[1, 6, 3, 12, 5, 18], [2, 6, 6, 12, 10, 18]]);
    Ok(())
}

pub(crate) fn together_they_replace_a_spoiled_whole(place: Place) -> Result<()> {
    let mut cells = [9; 4];
    let outcome = Context::run(|flow| {
        let cells = flow.data("cells", &mut cells);
        kit::call(flow.task("bad", cells.write()), place, || Err("on purpose"))?;
        cells.tiles(2)?.iter().try_for_each(|tile| kit::write(flow, place, tile, 3))?;
        flow.fetch(&cells).map(|cells| assert_eq!(cells, [3, 6, 3, 6]))
    });
    assert!(outcome.unwrap_err().spoiled_data().is_empty() && cells == [3, 6, 3, 6]);
    Ok(())
}

/// The recording has enough temporary data to use their memory again.
pub(crate) fn a_replay_leaves_what_is_outside_its_box(_: Place) -> Result<()> {
    Context::run(|flow| {
        let mut kept = Vec::new();
        let recording = flow.record(|| {
            (0..40).try_for_each(|_| kit::write(flow, Place::Host, &flow.empty("temporary", 4), 99))?;
            kept.push(flow.empty::<u32>("kept", 4));
            flow.task("inside", kept[0].write()).parallel_for(1..3, |_, cell| *cell = 0)
        })?;
        kit::write(flow, Place::Host, &kept[0], 1).and_then(|()| recording.replay())?;
        flow.fetch(&kept[0]).map(|cells| assert_eq!(cells, [1, 0, 0, 4]))
    })
}
