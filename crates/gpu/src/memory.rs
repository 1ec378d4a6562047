//! GPU buffers that peers in other processes can reach: allocated together, or allocated alone and registered.

use std::ops::Range;
use std::sync::{Arc, MutexGuard, Weak};

use tutti_base::log::log;
use tutti_base::op::Ptr;
use tutti_base::sync::lock;
use tutti_base::{Error, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_hal::memory::{self, Physical, Plain, Reservation};
use tutti_hal::{Device, Vendor, gpus};
use tutti_plan::SetupStep;

use crate::ipc::Segment;
use crate::scratch::{PeerAccess, denies_peer_access};
use crate::window::{Sizes, Window};
use crate::{GpuRank, State, multicast};

impl GpuRank {
    /// Takes a window out of use. Those that are out of use are let go once no call could be in them.
    pub(crate) fn retire(&self, window: Option<&Arc<Window>>) {
        let mut state = lock(&self.state);
        window.inspect(|window| state.windows.remove(window));
        state.retired.extend(window.map(|window| window.clone() as _));
        self.release_retired(state);
    }

    pub(crate) fn release_retired(&self, mut state: MutexGuard<'_, State>) {
        if !state.retired.is_empty() && self.is_done(state.last_event.event().as_ref()).unwrap_or(true) {
            let retired = std::mem::take(&mut state.retired);
            // Dropping an export waits for the peers' importers, which wait for their own ranks' locks.
            drop(state);
            drop(retired);
        }
    }

    /// Allocates symmetric GPU memory, zeroed. All ranks call this together.
    pub fn allocate(self: &Arc<Self>, bootstrap: &mut Bootstrap, bytes: usize) -> Result<Part> {
        self.retire(None);
        bootstrap.begin_with(SetupStep::AllocateGpu, format_args!("{bytes} bytes"))?;
        bootstrap.within_host(|bootstrap| self.allocate_within_host(bootstrap, bytes))
    }

    fn allocate_within_host(self: &Arc<Self>, bootstrap: &mut Bootstrap, bytes: usize) -> Result<Part> {
        if self.device.vendor() == Vendor::Amd {
            let own = Window::own(self.device, bytes);
            let zeroed = own
                .and_then(|own| own.prepare((0, self.device), bytes, self.timeout, |_| Ok(())).map(|()| own));
            let window = Arc::new(bootstrap.agree(zeroed)?);
            return Ok(self.adopt(window.clone(), window.addresses.start));
        }
        let open = self.shared.access != PeerAccess::None;
        let mut window =
            Window::on_devices(bootstrap, &self.shared.topology, Sizes::kept_whole(bytes), open)?;
        if self.shared.has_multicast {
            multicast::bind(bootstrap, &self.shared.topology, window.as_mut())?;
        }
        let window = bootstrap.share(Ok(window))?;
        bootstrap.agree(window.prepare((self.rank, self.device), bytes, self.timeout, |_| Ok(())))?;
        let start = window.part(self.rank);
        Ok(self.adopt(window, start.addr()))
    }

    /// Lets calls on a window go direct. All ranks adopt the same windows in the same order.
    pub(crate) fn adopt(self: &Arc<Self>, window: Arc<Window>, start: usize) -> Part {
        lock(&self.state).windows.add(&window, window.addresses.clone());
        Part { start, window, user: Arc::downgrade(self) }
    }

    /// Maps each rank's buffer for all others: as a window if it can be one, and otherwise by itself. All ranks call this together.
    pub fn register(
        self: &Arc<Self>,
        bootstrap: &mut Bootstrap,
        buffer: Range<usize>,
    ) -> Result<Box<dyn Send + Sync>> {
        bootstrap.begin(SetupStep::Register)?;
        bootstrap.within_host(|bootstrap| self.register_within_host(bootstrap, buffer))
    }

    fn register_within_host(
        self: &Arc<Self>,
        bootstrap: &mut Bootstrap,
        buffer: Range<usize>,
    ) -> Result<Box<dyn Send + Sync>> {
        let needs_window =
            !self.shared.is_one_process || self.shared.has_multicast || self.proxy.get().is_some();
        if needs_window && self.device.vendor() == Vendor::Nvidia && self.shared.access != PeerAccess::None {
            match self.map_for_peers(bootstrap, buffer.clone()) {
                Err(error) if denies_peer_access(&error) => {
                    log!(INFO, "a registered buffer is no window, because {error}")
                }
                mapped => return mapped.map(|part| Box::new(part) as _),
            }
        }
        Ok(Box::new(self.register_locally(buffer, true)))
    }

    fn map_for_peers(self: &Arc<Self>, bootstrap: &mut Bootstrap, buffer: Range<usize>) -> Result<Part> {
        let (mut window, start, is_whole) =
            Window::of_buffers(bootstrap, &self.shared.topology, buffer.clone())?;
        if self.shared.has_multicast && is_whole {
            multicast::bind(bootstrap, &self.shared.topology, window.as_mut())?;
        }
        let window = bootstrap.share(Ok(window))?;
        let shift = window.part(self.rank).addr().wrapping_sub(start);
        lock(&self.state).windows.add_alias(&window, window.addresses.start, buffer.clone(), shift);
        Ok(Part { start: buffer.start, window, user: Arc::downgrade(self) })
    }
}

/// Memory of one GPU that can be exported, and that its peers in this process can use.
pub struct Shareable {
    start: usize,
    _memory: Box<dyn Send + Sync>,
}

impl Shareable {
    pub fn new(ordinal: usize, bytes: usize) -> Result<Self> {
        let device = Device::get(ordinal)?;
        if !device.has_virtual_memory {
            // No peer can map it then.
            return Plain::new(device, bytes.max(1))
                .map(|memory| Self { start: memory.start.addr(), _memory: Box::new(memory) });
        }
        let whole = bytes.max(1).checked_next_multiple_of(memory::granularity(device)?);
        let whole = whole.ok_or_else(|| Error::argument(format!("{bytes} bytes is too much")))?;
        let memory = Physical::new(device, whole, true)?;
        let mut addresses = Reservation::new(device, whole)?;
        let users: Vec<_> = (0..gpus()?.len()).filter(|peer| device.can_reach(*peer)).collect();
        addresses.map(0, whole, &memory, &users)?;
        let segment = Segment::new(ordinal, addresses.addresses.clone());
        // The handle is held so that an export can find it again.
        Ok(Self { start: addresses.addresses.start, _memory: Box::new((segment, addresses, memory)) })
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

/// One rank's part of a symmetric allocation.
pub struct Part {
    start: usize,
    pub(crate) window: Arc<Window>,
    user: Weak<GpuRank>,
}

impl Part {
    /// It is 0 if no peer's part is mapped.
    pub fn stride(&self) -> usize {
        self.window.stride
    }

    pub fn start(&self) -> usize {
        self.start
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        // If the rank has gone, it drained its calls then.
        match self.user.upgrade() {
            Some(user) if user.control().is_inherited() => std::mem::forget(self.window.clone()),
            Some(user) => user.retire(Some(&self.window)),
            None => {}
        }
    }
}
