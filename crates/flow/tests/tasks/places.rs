//! Grids, automatic placement and eviction.

use std::sync::Mutex;

use tutti_flow::ErrorKind::{OutOfMemory, Refused};
use tutti_flow::{Config, Context, Grid, Op, Place, Result, Value};

use crate::kit::{self, Target, assert_error};

pub(crate) fn only_halos_move(gpu: Place) -> Result<()> {
    const SOURCE: &str = "__device__ void body(size_t i, size_t j, View<const unsigned> x, View<unsigned> y) { y(i, j) = x(i - 1, j) + x(i + 1, j); }";
    let (grid, mut cells) = (Grid::new(kit::places_beside(gpu)), [[1u32; 50 * 8]; 2]);
    Config::new().trace(true).run(|flow| {
        let [a, b] = cells.each_mut().map(|cells| flow.data("cells", cells).reshaped([50, 8]).unwrap());
        let two_sweeps = || {
            [(&a, &b), (&b, &a)].into_iter().try_for_each(|(from, to)| {
                let task = flow.task("sweep", (from.read().halo([1, 0]), to.write()));
                // SAFETY: the source keeps to its halo.
                unsafe {
                    task.parallel_for_on(
                        &grid,
                        [1..49, 0..8],
                        |[i, j], (x, y)| *y = x.at([i - 1, j]) + x.at([i + 1, j]),
                        SOURCE,
                        (),
                    )
                }
            })
        };
        let before = two_sweeps().and_then(|()| kit::copied(flow))?;
        two_sweeps()?;
        // In each sweep a row crosses each border in both directions.
        assert_eq!(kit::copied(flow)? - before, 2 * (grid.places().len() - 1) * 2 * 8 * size_of::<u32>());
        Ok(())
    })?;
    assert_eq!(cells[0][25 * 8], 16);
    Ok(())
}

pub(crate) fn the_least_recent_is_evicted(gpu: Place) -> Result<()> {
    const BYTES: usize = 4096;
    Config::new().trace(true).gpu_memory_limit(3 * BYTES).run(|flow| {
        let data = [0; 4].map(|_| flow.empty::<u32>("data", BYTES / 4));
        let touch = |at: usize| {
            kit::call(flow.task("touch", data[at].read()), gpu, || ()).and_then(|()| kit::copied(flow))
        };
        (0..3).try_for_each(|at| kit::write(flow, gpu, &data[at], 1 + at as u32))?;
        touch(0).and_then(|_| kit::write(flow, gpu, &data[3], 4))?;
        assert_eq!([touch(0)?, touch(2)?, touch(3)?], [BYTES; 3], "only the second has gone");
        assert_eq!(touch(1)?, 3 * BYTES, "it comes back in place of the first");
        assert_eq!(
            [touch(2)?, touch(3)?, touch(0)?],
            [3 * BYTES, 3 * BYTES, 4 * BYTES],
            "one that has not changed is not copied out again"
        );

        assert_error(
            kit::call(flow.task("all", Vec::from_iter(data.iter().map(|data| data.read()))), gpu, || ()),
            OutOfMemory,
            "limit is 12288 bytes",
        );
        kit::write(flow, gpu, &flow.empty("of another size", 3 * BYTES / 4), 1)?;
        for (data, salt) in data.iter().zip(1..) {
            assert!(flow.fetch(data)?.into_iter().eq((1..=BYTES as u32 / 4).map(|at| salt * at)));
        }
        Ok(())
    })
}

/// Other data has taken nearly all of the GPU, and cannot be evicted.
pub(crate) fn a_full_gpu_evicts(gpu: Place) -> Result<()> {
    const BYTES: usize = 1 << 20;
    tutti_flow::release_memory()?;
    let stream = cudarc::driver::CudaContext::new(0).and_then(|context| context.new_stream()).unwrap();
    let left = cudarc::driver::result::mem_get_info().unwrap().0;
    // SAFETY: it is never read.
    let _filler = unsafe { stream.alloc::<u8>(left - 200 * BYTES) }.unwrap();
    stream.synchronize().unwrap();
    Context::run(|flow| {
        let data = Vec::from_iter((0..250).map(|_| flow.empty::<u32>("data", BYTES / 4)));
        for (data, salt) in data.iter().zip(1..) {
            kit::call(flow.task("take", data.write()), gpu, || ())
                .and_then(|()| kit::write(flow, gpu, &data.tile(7..9)?, salt))?;
        }
        let left = cudarc::driver::result::mem_get_info().unwrap().0;
        assert!(left >= 32 * BYTES, "the driver has only {left} bytes for new streams and kernels");
        // The small pieces' memory must go back to the driver for this.
        kit::call(flow.task("take", flow.empty::<u8>("large", 50 * BYTES).write()), gpu, || ())?;
        for (data, salt) in data.iter().zip(1..) {
            assert_eq!(flow.fetch(&data.tile(7..9)?)?, [salt, 2 * salt]);
        }
        Ok(())
    })?;
    tutti_flow::release_memory()
}

pub(crate) fn tasks_follow_their_data_among_own_gpus(_: Place) -> Result<()> {
    let chosen = &Mutex::new([const { Vec::new() }; 4]);
    Config::new().gpus([0, 1]).run(|flow| {
        let data = [0; 4].map(|_| flow.empty::<u32>("data", 1 << 20));
        for (round, at) in (0..5).flat_map(|round| (0..4).map(move |at| (round, (at + round) % 4))) {
            let access = if round == 0 { data[at].write() } else { data[at].read_write() };
            flow.task("note", access)
                .on_any_gpu(move |stream, _| chosen.lock().unwrap()[at].push(stream.gpu()))?;
        }
        Ok(())
    })?;
    assert_eq!(*chosen.lock().unwrap(), [[0; 5], [1; 5], [0; 5], [1; 5]]);
    assert_error(
        Config::new().gpus([0, 99]).run(|flow| flow.task("lost", ()).on_any_gpu(|_, _| ())),
        Refused,
        "[0, 99]",
    );
    Ok(())
}

pub(crate) fn the_choice_changes_no_bit_among_own_gpus(_: Place) -> Result<()> {
    let sum = |gpus: &[usize]| {
        let used = Mutex::new(std::collections::BTreeSet::new());
        let sums = Config::new().gpus(gpus.iter().copied()).run(|flow| {
            let (total, map, used) = (flow.empty::<f32>("total", 1), flow.empty::<u32>("map", 1), &used);
            for at in 0..150 {
                let value = (at as f32).sin() * 1.1f32.powi(at % 90);
                flow.task("add", total.relaxed(Op::Sum)).on_any_gpu(move |stream, part| {
                    used.lock().unwrap().insert(stream.gpu());
                    // SAFETY: the kernel stores these 32 bits.
                    unsafe { stream.launch(kit::kernel(stream.gpu(), "set")?, 1, 1, (&part, Value(value))) }
                })?;
            }
            for at in 0..150 {
                kit::mix(flow, None, Target::Part(map.relaxed(kit::composing())), true, at, Vec::new())?;
            }
            Ok((flow.fetch(&total)?[0].to_bits(), flow.fetch(&map)?))
        });
        assert_eq!(used.into_inner().unwrap().len(), gpus.len());
        sums
    };
    assert_eq!(sum(&[0])?, sum(&[1, 0])?);
    Ok(())
}
