//! What is allocated, and what is copied.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tutti_flow::{Context, ErrorKind, Op, Place, Result};

use crate::kit::{self, assert_error};

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: passed on.
        let start = unsafe { System.alloc(layout) };
        if !start.is_null() {
            PEAK.fetch_max(HELD.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        }
        start
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// They all read one datum, make and drop others, and are relaxed on one more. A byte for each would show.
pub(crate) fn a_million_tasks_take_no_more_than_a_few(place: Place) -> Result<()> {
    let tasks = if place != Place::Host && kit::is_stand_in() { 30_000 } else { 1_000_000 };
    Context::run(|flow| {
        let (shared, total) = (flow.constant("shared", &[1u32]), flow.empty::<u32>("total", 1));
        let submit = |tasks| {
            for _ in 0..tasks / 2 {
                let passing = flow.empty::<u32>("passing", 100);
                kit::call(flow.task("make", (shared.read(), passing.write())), place, || ())?;
                kit::call(flow.task("use", (passing.read(), total.relaxed(Op::Sum))), place, || ())?;
            }
            flow.wait().map(|()| HELD.load(Relaxed))
        };
        let before = submit(10_000)?;
        PEAK.store(before, Relaxed);
        let (after, peak) = (submit(tasks)?, PEAK.load(Relaxed));
        assert!(
            after < before + 500_000 && peak < before + (4 << 20),
            "{before} bytes became {after}, by way of {peak}"
        );
        Ok(())
    })
}

/// The tasks break their promise, and change a copy that they only read. A further copy would undo that.
pub(crate) fn copies_are_made_only_where_needed(gpu: Place) -> Result<()> {
    let (set, mut cell) = (kit::kernel(0, "set")?, [5]);
    Context::run(|flow| {
        let (cell, seen) = (flow.data("cell", &mut cell), flow.empty::<u32>("seen", 1));
        let on_the_gpu = || kit::copy(flow, gpu, &seen, &cell).and_then(|()| flow.fetch(&seen));
        flow.task("mark", cell.read())
            // SAFETY: these are the kernel's arguments, and no other task runs meanwhile.
            .on_gpu(0, |stream, cell| unsafe { stream.launch(set, 1, 1, (&cell, 6u32)) })?;
        flow.wait()?;
        assert_eq!((flow.fetch(&cell)?, on_the_gpu()?), (vec![5], vec![6]), "both copies stay valid");
        flow.record(|| kit::copy(flow, gpu, &seen, &cell))?.replay()?;
        assert_eq!(flow.fetch(&seen)?, [6], "and through a replay");

        kit::write(flow, Place::Host, &cell, 7)?;
        kit::call(flow.task("overwrite", cell.write()), gpu, || ())?;
        assert_eq!(on_the_gpu()?, [6], "a writer is sent no value");
        kit::write(flow, Place::Host, &cell, 8)?;
        assert_eq!(on_the_gpu()?, [8]);
        Ok(())
    })
}

pub(crate) fn it_is_pooled_and_running_out_is_an_error(gpu: Place) -> Result<()> {
    let addresses = &Mutex::new(HashSet::new());
    for _ in 0..3 {
        Context::run(|flow| {
            (0..200).try_for_each(|_| {
                let task = flow.task("note", flow.empty::<u8>("passing", 3 << 20).write());
                task.on_gpu(0, |_, view| _ = addresses.lock().unwrap().insert(view.as_ptr().addr()))
            })
        })?;
    }
    assert!(addresses.lock().unwrap().len() <= 16);

    // Fill the GPU, and then twice again with other sizes, which the first's memory has to make way for.
    let unit: usize = if kit::is_stand_in() { 1 << 28 } else { 1 << 31 };
    let fill = |flow: &Context<'_>, bytes: usize| {
        // One task has them all, so none can be evicted.
        let fits = |count: &usize| {
            let outcome = kit::call(
                flow.task(
                    "take",
                    Vec::from_iter((0..*count).map(|_| flow.empty::<u8>("filler", bytes).write())),
                ),
                gpu,
                || (),
            );
            outcome
                .map_err(|error| assert_error::<()>(Err(error), ErrorKind::OutOfMemory, "`filler` needs"))
                .is_ok()
        };
        (1..(1 << 40) / bytes).find(|count| !fits(count)).expect("the GPU has no end") - 1
    };
    let (first, second) = Context::run(|flow| Ok((fill(flow, unit), fill(flow, unit / 2))))?;
    let third = Context::run(|flow| Ok(fill(flow, unit / 4)))?;
    assert!(first > 1 && second >= 2 * first - 1 && third >= 4 * first - 2, "{first}, {second}, {third}");
    tutti_flow::release_memory()
}

pub(crate) fn recordings_reuse_it(place: Place) -> Result<()> {
    let addresses = &Mutex::new(HashSet::new());
    let note = move |address: *const u8| _ = addresses.lock().unwrap().insert(address.addr());
    Context::run(|flow| {
        let submit = || {
            let task = flow.task("note", flow.empty::<u8>("passing", 5000).write());
            match place {
                Place::Host => task.on_host(move |view| note(view.as_ptr())),
                Place::Gpu(gpu) => task.on_gpu(gpu, move |_, view| note(view.as_ptr())),
            }
        };
        (0..100).try_for_each(|_| flow.record(submit)?.replay())
    })?;
    assert!(addresses.lock().unwrap().len() <= 16);
    Ok(())
}

pub(crate) fn a_recording_keeps_its_bodies_until_it_is_done(place: Place) -> Result<()> {
    struct Owned<'a>(&'a AtomicUsize);
    impl Drop for Owned<'_> {
        fn drop(&mut self) {
            self.0.fetch_add(1, Relaxed);
        }
    }
    let (drops, gate) = (AtomicUsize::new(0), kit::Meeting::default());
    Context::run(|flow| {
        let (turn, owned) = (flow.token("turn"), Owned(&drops));
        flow.task("gate", turn.write()).on_host(|()| gate.attend(2))?;
        flow.record(|| kit::call(flow.task("own", turn.write()), place, move || _ = &owned))?.replay()?;
        assert_eq!(drops.load(Relaxed), 0);
        gate.attend(2);
        flow.wait().map(|()| assert_eq!(drops.load(Relaxed), 1))
    })
}

/// Without peer access, the driver would stage the copy through the host. Only the stand-in tells.
pub(crate) fn data_moves_straight_between_own_gpus(_: Place) -> Result<()> {
    let staged = || {
        let mut counts = [0; 4];
        // SAFETY: that is the function's signature in the stand-in's `access.cpp`.
        let read = unsafe {
            cudarc::driver::sys::culib().get::<extern "C" fn(i32, i32, &mut [u64; 4])>("stand_in_counts")
        };
        read.iter().for_each(|read| read(0, 1, &mut counts));
        counts[2]
    };
    let before = staged();
    Context::run(|flow| {
        let [first, second] = ["first", "second"].map(|name| flow.empty::<u32>(name, 1));
        kit::write(flow, Place::Gpu(0), &first, 7)?;
        kit::copy(flow, Place::Gpu(1), &second, &first)?;
        assert_eq!(flow.fetch(&second)?, [7]);
        Ok(())
    })?;
    assert_eq!(staged(), before);
    Ok(())
}
