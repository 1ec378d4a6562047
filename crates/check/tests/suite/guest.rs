//! What the library takes from its host process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use tutti::DType;
use tutti_check::{Case, Kind, Rig};

use crate::setups::Setup;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub(crate) fn calls_allocate_nothing(rig: &mut Rig, _: &Setup) -> Result<()> {
    for kind in [Kind::Plain, Kind::Symmetric] {
        let trial = rig.load(Case { kind, ..Case::sum(DType::F32, 1 << 21) })?;
        let before = ALLOCATIONS.get();
        assert!(before > 0, "the allocator counts");
        for piece in [0..1, 1..100_000, 100_000..1 << 21] {
            rig.call(&trial, piece)?;
        }
        assert_eq!(ALLOCATIONS.get(), before);
        rig.verify(&trial)?;
    }
    Ok(())
}
