//! The step that copies a region from one instance to another.

use super::datum::{Datum, Instance};
use crate::gpu::Gpu;
use crate::region::Region;
use crate::run::{Kind, Space, Step, Touch};

/// Planes of rows. Each pair is for the destination and the source, and all but the counts is in bytes.
#[derive(Clone, Copy)]
struct Rows {
    first: [usize; 2],
    width: usize,
    /// For the rows and for the planes: how many, and how far apart.
    levels: [(usize, [usize; 2]); 2],
}

impl Rows {
    /// Makes the rows as long as they can be.
    fn new(datum: &Datum, ends: [&Instance; 2], region: &Region) -> Self {
        let mut rows =
            Self { first: ends.map(|end| end.block.address), width: datum.bytes, levels: [(1, [0; 2]); 2] };
        let Some(frame) = datum.frame.filter(|_| *region != Region::ALL) else { return rows };
        let (slots, extent) = (ends.map(|end| end.slot(frame, region.start, datum.element)), region.extent());
        (rows.first, rows.width) = (slots.map(|slot| slot.address), extent[2] * datum.element);
        let mut level = 0;
        for at in [1, 0].into_iter().filter(|at| extent[*at] > 1) {
            let pitches = slots.map(|slot| slot.strides[at] * datum.element);
            if level == 0 && pitches == [rows.width; 2] {
                rows.width *= extent[at];
            } else {
                rows.levels[level] = (extent[at], pitches);
                level += 1;
            }
        }
        rows
    }

    /// The addresses of each plane.
    fn planes(self) -> impl Iterator<Item = [usize; 2]> {
        let (planes, pitches) = self.levels[1];
        (0..if self.width > 0 { planes } else { 0 })
            .map(move |plane| [0, 1].map(|end| self.first[end] + plane * pitches[end]))
    }

    /// # Safety
    /// This and the next need the rows to be the caller's until they are copied.
    unsafe fn copy_on_host(self) {
        let (rows, [to_pitch, from_pitch]) = self.levels[0];
        for ([to, from], row) in self.planes().flat_map(|plane| (0..rows).map(move |row| (plane, row))) {
            // SAFETY: passed on, and two instances never overlap.
            unsafe {
                ((from + row * from_pitch) as *const u8)
                    .copy_to_nonoverlapping((to + row * to_pitch) as _, self.width)
            };
        }
    }

    unsafe fn copy_on(self, gpu: &Gpu, stream: tutti_hal::Stream) -> tutti::Result<()> {
        let (rows, [to_pitch, from_pitch]) = self.levels[0];
        // SAFETY: passed on.
        self.planes().try_for_each(|[to, from]| unsafe {
            stream.copy_rows(gpu.device, [to, to_pitch], [from, from_pitch], self.width, rows)
        })
    }
}

/// A copy to or from pageable memory is a step on the host, since the driver would block anyway.
pub(super) fn copy(datum: &Datum, to: &Instance, from: &Instance, region: &Region) -> Step {
    let name = format!("copy {} bytes of `{}` to {}", datum.bytes_in(region), datum.name, to.block.place());
    let uses = [datum.hold(to, Touch::Overwrite, region), datum.hold(from, Touch::Read, region)];
    let (rows, spaces) = (Rows::new(datum, [to, from], region), [to.block.space, from.block.space]);
    let gpu = to.block.gpu().or_else(|| from.block.gpu());
    let on_stream = gpu.filter(|_| !spaces.contains(&Space::Pageable));
    Step::new(Kind::Copy, name, on_stream, uses, move |stream| {
        // SAFETY: the step has the region of both blocks, and its stream is live.
        unsafe {
            match (gpu, on_stream) {
                (None, _) => rows.copy_on_host(),
                (Some(gpu), None) => gpu.run_now(|stream| rows.copy_on(gpu, stream))?,
                (Some(gpu), Some(_)) => rows.copy_on(gpu, tutti_hal::Stream::from_raw(stream))?,
            }
        }
        Ok(())
    })
}
