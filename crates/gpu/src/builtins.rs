//! A rank's loaded kernels, and the choice among them.

use tutti_base::Result;
use tutti_hal::{Device, Function};
use tutti_plan::{Call, Placement, Protocol, Schedule};

use crate::compile::{self, Fit, Kernel, P2P_CAPACITIES, Variant};
use crate::topology::Topology;

/// Beyond this, the threads of a narrow block would each take several turns at an inline chunk.
const WIDE_INLINE_ABOVE: u64 = 2 * 1792;

/// The kernels that every rank has.
#[derive(Clone, Copy)]
pub(crate) struct Builtins {
    pub(crate) fit: Fit,
    inline: Function,
    wide_inline: Function,
    /// The plain one, and the one that converts.
    pub(crate) rank: [Function; 2],
    /// The same two in wide blocks, if the fit has them.
    wide: Option<[Function; 2]>,
    /// The plain wide one, for windows that are bound to a switch.
    pub(crate) multicast: Option<Function>,
    pub(crate) batch: Function,
    pub(crate) arrival_barrier: Function,
    pub(crate) alias_check: Function,
    pub(crate) p2p: [Function; P2P_CAPACITIES.len()],
    pub(crate) wide_p2p: Option<Function>,
}

impl Builtins {
    pub(crate) fn load(device: &Device, fit: Fit) -> Result<Self> {
        use {Kernel::*, Variant::*};
        // The probe is loaded now, since a later load could wait for this communicator's kernels.
        let plain = [Inline, WideInline, Batch, ArrivalBarrier, AliasCheck, Probe, P2p(0), P2p(1), P2p(2)];
        let reducing = [Rank].into_iter().chain(fit.wide.then_some(Wide));
        let kernels = plain.into_iter().chain(fit.wide.then_some(WideP2p)).map(|kernel| (kernel, Plain));
        let kernels = Vec::from_iter(
            kernels.chain(reducing.flat_map(|kernel| [(kernel, Plain), (kernel, Converting)])),
        );
        let loaded = compile::load(device, &kernels, fit)?;
        let at = |kernel| kernels.iter().take_while(|(other, _)| *other != kernel).count();
        let one = |kernel| loaded[at(kernel)];
        let both = |kernel| [one(kernel), loaded[at(kernel) + 1]];
        Ok(Self {
            fit,
            inline: one(Inline),
            wide_inline: one(WideInline),
            rank: both(Rank),
            wide: fit.wide.then(|| both(Wide)),
            multicast: None,
            batch: one(Batch),
            arrival_barrier: one(ArrivalBarrier),
            alias_check: one(AliasCheck),
            p2p: std::array::from_fn(|size| one(P2p(size))),
            wide_p2p: fit.wide.then(|| one(WideP2p)),
        })
    }

    /// A pair's data would only travel further through the switch.
    pub(crate) fn with_multicast(self, device: &Device, ranks: usize) -> Result<Self> {
        let kernels = Vec::from_iter((ranks > 2).then_some((Kernel::Wide, Variant::Multicast)));
        Ok(Self { multicast: compile::load(device, &kernels, self.fit)?.pop(), ..self })
    }

    /// A wide block may take a whole multiprocessor, and all ranks' inline kernels must be resident together.
    pub(crate) fn for_sharers(self, topology: &Topology) -> Self {
        Self {
            wide_inline: if topology.has_multiprocessor_for_each() { self.wide_inline } else { self.inline },
            ..self
        }
    }

    /// The kernel of a call that a rank launches by itself.
    #[inline]
    pub(crate) fn of_call(&self, call: &Call, schedule: &Schedule, placement: Placement) -> Function {
        if schedule.protocol == Protocol::Inline {
            let is_wide = schedule.chunk > WIDE_INLINE_ABOVE && placement != Placement::Turns;
            return if is_wide { self.wide_inline } else { self.inline };
        }
        let [plain, converting] = match self.wide {
            Some(wide) if placement == Placement::OwnGpu => wide,
            _ => self.rank,
        };
        if call.needs_converting_kernel() { converting } else { plain }
    }
}

/// The kernels of a user's operator.
pub struct Kernels {
    /// The GPU, the capacity and the joint kernel that they were made for.
    pub(crate) fit: (usize, usize, Option<Kernel>),
    pub(crate) rank: Function,
    /// There is one if they were made for ranks with a GPU each.
    pub(crate) wide: Option<Function>,
    pub(crate) joint: Option<Function>,
}

impl Kernels {
    /// As [`Builtins::of_call`].
    pub(crate) fn of_call(&self, schedule: &Schedule, placement: Placement) -> Function {
        let is_wide = placement == Placement::OwnGpu && schedule.protocol != Protocol::Inline;
        self.wide.filter(|_| is_wide).unwrap_or(self.rank)
    }
}
