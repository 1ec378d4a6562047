//! Binding a window to a multicast object, through which an NVSwitch reduces and broadcasts. It has never run on hardware, so a
//! communicator's switch must prove itself against the ordinary path before it is used.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tutti_base::log::log;
use tutti_base::op::{DevicePtr, Ptr};
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::bootstrap::Bootstrap;
use tutti_control::node::Control;
use tutti_hal::PrivateStream;
use tutti_hal::memory::{Binding, Physical, Reservation};

use crate::abi::MulticastProbe;
use crate::compile::{self, Kernel, Variant};
use crate::process_registry;
use crate::topology::Topology;
use crate::window::{Sizes, Window};

/// One process's part in the object.
pub(crate) struct Multicast {
    addresses: Reservation,
    bindings: Vec<Binding>,
    control: Arc<Control>,
    /// Whether a peer may still read through it when this process's last call has ended.
    is_read_late: AtomicBool,
}

impl Multicast {
    /// Binds all of each part. All ranks call this together and get the same outcome, and leaders pass the window.
    fn new(bootstrap: &mut Bootstrap, topology: &Topology, window: Option<&Window>) -> Result<Option<Self>> {
        let node_group = bootstrap.node_group.clone();
        let device = topology.device_of(bootstrap.rank)?;
        let is_shared = !node_group.is_one_process();
        let create = |window: &Window| {
            let object = Physical::multicast(device, node_group.size(), window.stride, is_shared)?;
            Ok((is_shared.then(|| object.export()).transpose()?, object))
        };
        let created = window.filter(|_| bootstrap.rank == 0).map(create).transpose();
        let (descriptor, created) = bootstrap.agree(created)?.unzip();
        let received = bootstrap.pass(0, descriptor.flatten().as_ref().map(AsFd::as_fd))?;
        let imported = received.map(|descriptor| Physical::import(device, descriptor.as_fd())).transpose();
        let object = bootstrap.agree(imported)?.or(created).map(Arc::new);

        let ranks = Vec::from_iter(node_group.member_list.ranks_of_process(bootstrap.rank));
        let leading = object.as_ref().zip(window);
        // Binding and mapping wait inside the driver for every GPU to have been added, so that is agreed first.
        let add = |object: &Arc<Physical>| {
            ranks.iter().try_for_each(|rank| object.add_device(topology.device_of(*rank)?))
        };
        bootstrap.agree(object.as_ref().map_or(Ok(()), add))?;
        let bind = |(object, window): (&Arc<Physical>, &Window)| {
            let bind = |&rank| {
                Binding::new(object.clone(), topology.device_of(rank)?, window.part(rank), window.stride)
            };
            ranks.iter().map(bind).collect()
        };
        let bindings = bootstrap.agree(leading.map_or(Ok(Vec::new()), bind))?;
        let map = |(object, window): (&Arc<Physical>, &Window)| {
            let mut addresses = Reservation::new(device, window.stride)?;
            addresses.map(0, window.stride, object, &topology.local_gpus())?;
            Ok(Self {
                addresses,
                bindings,
                control: node_group.control.clone(),
                is_read_late: AtomicBool::new(false),
            })
        };
        bootstrap.agree(leading.map(map).transpose())
    }

    pub(crate) fn start(&self) -> DevicePtr {
        DevicePtr::new(self.addresses.addresses.start)
    }

    /// Keeps the bindings until all ranks have gone. A direct call needs no such thing, since it ends with a round.
    pub(crate) fn allow_late_reads(&self) {
        self.is_read_late.store(true, Relaxed);
    }
}

impl Drop for Multicast {
    fn drop(&mut self) {
        if *self.is_read_late.get_mut() || self.control.has_failed() {
            self.bindings
                .drain(..)
                .for_each(|binding| process_registry::unbind_after(self.control.clone(), binding));
        }
    }
}

/// Binds a window whose parts are whole, or else says why not. All ranks call this together, and leaders pass the window.
pub(crate) fn bind(
    bootstrap: &mut Bootstrap,
    topology: &Topology,
    window: Option<&mut Window>,
) -> Result<()> {
    let made = Multicast::new(bootstrap, topology, window.as_deref());
    if let Some((window, multicast)) = window.zip(or_warn(bootstrap, "calls on a new buffer", made)?) {
        window.multicast = multicast;
    }
    Ok(())
}

/// Whether the ranks have a switch that works. All call this together, and get the same answer.
pub(crate) fn is_usable(bootstrap: &mut Bootstrap, topology: &Topology, timeout: Duration) -> Result<bool> {
    // A switch has few groups, and dropped teams may still have some.
    process_registry::tidy();
    let proof = prove(bootstrap, topology, timeout);
    Ok(or_warn(bootstrap, "collectives", proof)?.is_some())
}

fn or_warn<T>(bootstrap: &Bootstrap, what: &str, outcome: Result<T>) -> Result<Option<T>> {
    bootstrap.node_group.control.check()?;
    if let (Err(why), 0) = (&outcome, bootstrap.rank) {
        log!(WARN, "{what} will not use multicast, because {why}");
    }
    Ok(outcome.ok())
}

fn prove(bootstrap: &mut Bootstrap, topology: &Topology, timeout: Duration) -> Result<()> {
    let (me, ranks) = (bootstrap.rank, bootstrap.node_group.size());
    let device = topology.device_of(me)?;
    bootstrap.agree(match device.has_multicast && device.arch.is_from_sm_90() {
        _ if topology.shares_gpu() => Err(Error::unavailable("ranks share a GPU")),
        false => Err(Error::unavailable("its GPU does not offer that")),
        true => Ok(()),
    })?;
    let kernel = bootstrap.agree(compile::load(
        device,
        &[(Kernel::MulticastProbe, Variant::Plain)],
        compile::Fit::ANY,
    ))?[0];
    let window = Window::on_devices(bootstrap, topology, Sizes::kept_whole(1), true)?;
    let multicast = Multicast::new(bootstrap, topology, window.as_ref())?;
    let both = bootstrap.share(Ok(multicast.zip(window)))?;
    let (multicast, window) = &*both;
    let run = |step| {
        let stream = PrivateStream::new(device)?;
        let (start, stride) = (window.part(0), window.stride);
        let probe = MulticastProbe {
            start,
            multicast: multicast.start(),
            stride,
            me: me as u16,
            ranks: ranks as u16,
            step,
        };
        // SAFETY: the window is held until all ranks have agreed, and the kernel waits for nothing.
        unsafe { tutti_hal::launch(device, kernel, [1, 1], stream.handle(), [(&raw const probe).cast()]) }?;
        match stream.read::<u32>(window.part(me), timeout)? {
            0 => Ok(()),
            _ => Err(Error::new(ErrorKind::Cuda, "the switch's results differ from the ordinary path's")),
        }
    };
    (0..3).try_for_each(|step| bootstrap.agree(run(step)))
}
