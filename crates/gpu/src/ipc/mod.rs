//! Direct calls on ordinary buffers between processes, as far as their lifetime is known: that of a graph, of a registration, or of
//! an allocator's segment.
//!
//! Each rank decides alone. Its `exporter` has every peer's `importer` map a buffer, and its headers then give each peer an address
//! of that peer's own process. To the kernels those are plain pointers, with the same lease. What is not mapped yet is staged.

mod exporter;
mod importer;
mod message;
mod registration;
mod segments;

use std::ops::Range;
use std::sync::{Arc, Weak};

pub(crate) use exporter::Export;
use exporter::Exporter;
pub(crate) use importer::Importer;
pub use registration::Registration;
pub(crate) use segments::Segment;
pub use segments::{deregister_segment, register_segment};
use tutti_base::Result;
use tutti_base::log::log;
use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::settings::Settings;
use tutti_control::node::Control;
use tutti_hal::Device;
use tutti_hal::ipc::Allocation;
use tutti_plan::Protocol;

use crate::abi::{AliasCheck, Shifts};

/// Smaller calls gain too little from going direct to be worth a mapping.
const WORTH_MAPPING_FROM: u64 = 512 << 10;

/// One rank's exports.
pub(crate) struct Exports {
    device: &'static Device,
    exporter: Arc<Exporter>,
    least_bytes: u64,
    maps_graphs: bool,
    /// Those that a graph or a registration holds.
    live: Vec<Weak<Export>>,
    registered: Vec<Registered>,
}

struct Registered {
    /// That of its `Registration`. Allocations that lie in segments have none.
    number: Option<u64>,
    addresses: Range<usize>,
    /// It is tried once, at the first call.
    export: Option<Option<Arc<Export>>>,
}

impl Exports {
    pub(crate) fn new(
        device: &'static Device,
        control: Arc<Control>,
        rank: usize,
        settings: &Settings,
    ) -> Self {
        Self {
            device,
            exporter: Arc::new(Exporter::new(device, control, rank)),
            least_bytes: if settings.overrides.protocol == Some(Protocol::Direct) {
                0
            } else {
                WORTH_MAPPING_FROM
            },
            maps_graphs: settings.registers_graphs,
            live: Vec::new(),
            registered: Vec::new(),
        }
    }

    /// Whether a call of this size looks for exports. Its peers' calls have the same size.
    #[inline]
    pub(crate) fn serves(&self, bytes: u64) -> bool {
        bytes >= self.least_bytes
    }

    /// The export that has a buffer, if its lifetime is known. Only a capture waits for the peers to map it.
    pub(crate) fn of(&mut self, buffer: &Range<usize>, is_captured: bool) -> Option<Arc<Export>> {
        let export = match self.registration_of(buffer) {
            Some(at) => self.of_registered(at),
            None if is_captured && self.maps_graphs => self.find_or_export(buffer),
            None => None,
        }?;
        if is_captured && export.shifts().is_none() {
            self.exporter.await_replies();
        }
        Some(export)
    }

    fn registration_of(&mut self, buffer: &Range<usize>) -> Option<usize> {
        self.registered.iter().position(|known| holds(&known.addresses, buffer)).or_else(|| {
            let allocations = segments::have(self.device.ordinal, buffer)
                .then(|| Allocation::under(self.device, buffer))?
                .ok()?;
            let addresses = allocations.first()?.addresses.start..allocations.last()?.addresses.end;
            self.registered.push(Registered { number: None, addresses, export: None });
            Some(self.registered.len() - 1)
        })
    }

    fn of_registered(&mut self, at: usize) -> Option<Arc<Export>> {
        if self.registered[at].export.is_none() {
            self.registered[at].export = Some(self.find_or_export(&self.registered[at].addresses.clone()));
        }
        self.registered[at].export.clone().flatten()
    }

    fn find_or_export(&mut self, buffer: &Range<usize>) -> Option<Arc<Export>> {
        self.live.retain(|export| export.strong_count() > 0);
        let mut find_or_export = || -> Result<_> {
            let allocations = Allocation::under(self.device, buffer)?;
            if let Some(known) =
                self.live.iter().filter_map(Weak::upgrade).find(|known| known.has(&allocations))
            {
                return Ok(known);
            }
            let export = Arc::new(self.exporter.export(allocations)?);
            self.live.push(Arc::downgrade(&export));
            Ok(export)
        };
        let start = buffer.start;
        find_or_export().inspect_err(|why| log!(DEBUG, "calls on {start:#x} are staged, because {why}")).ok()
    }

    /// Those that calls in flight may be using, apart from graphs'.
    pub(crate) fn all_registered(&self) -> Vec<Arc<Export>> {
        self.registered.iter().filter_map(|known| known.export.clone().flatten()).collect()
    }
}

fn holds(whole: &Range<usize>, part: &Range<usize>) -> bool {
    whole.start <= part.start && part.end <= whole.end
}

/// The exports of a call's buffers, which all peers have mapped. An empty buffer has none.
#[derive(Default)]
pub(crate) struct Exposed {
    pub(crate) input: Option<Arc<Export>>,
    pub(crate) output: Option<Arc<Export>>,
}

impl Exposed {
    pub(crate) fn shifts_for(&self, rank: usize) -> Shifts {
        let shift = |export: &Option<Arc<Export>>| Some(*export.as_ref()?.shifts()?.get(rank)?);
        Shifts { input: shift(&self.input).unwrap_or(0), output: shift(&self.output).unwrap_or(0) }
    }

    /// What a graph must check of the input that peers read, and the output that they write. No two checks share a byte.
    pub(crate) fn checks(
        &self,
        input: &Range<usize>,
        output: &Range<usize>,
    ) -> impl Iterator<Item = AliasCheck> {
        let check = |export: &Option<Arc<Export>>, bytes: Range<usize>, is_output: bool| {
            let shift = export.as_ref()?.alias_shift().filter(|_| !bytes.is_empty())?;
            Some(AliasCheck { start: DevicePtr::new(bytes.start), bytes: bytes.len(), shift, is_output })
        };
        let before = input.start..input.end.min(output.start);
        let after = input.start.max(output.end)..input.end;
        [
            check(&self.input, before, false),
            check(&self.input, after, false),
            check(&self.output, output.clone(), true),
        ]
        .into_iter()
        .flatten()
    }
}
