//! What is particular to AMD's GPUs.

use anyhow::{Result, ensure};
use tutti::raw::Memory;
use tutti::{Config, DType, ErrorKind, Heap, Op, Protocol};
use tutti_check::{Case, Kind, Rig, Variant};

use crate::setups::Setup;

fn is_for_nvidia(error: Option<&tutti::Error>, what: &str) -> Result<()> {
    let says_so = |error: &tutti::Error| {
        error.kind() == ErrorKind::Unavailable
            && error.to_string().contains(&format!("{what} is offered only on NVIDIA GPUs"))
    };
    ensure!(error.is_some_and(says_so), "for {what}: {error:?}");
    Ok(())
}

pub(crate) fn what_stays_with_nvidia_is_refused(rig: &mut Rig, _: &Setup) -> Result<()> {
    is_for_nvidia(Heap::new(&rig.comms[0], Memory::Gpu).err().as_ref(), "a heap in GPU memory")?;
    let route = rig.check(Case { kind: Kind::Symmetric, ..Case::sum(DType::F32, 100_000) })?;
    ensure!(route.protocol == Protocol::Staged, "a call on symmetric memory went {route:?}");
    let allocation = rig.comms[0].allocate(64, Memory::Gpu)?;
    let me = rig.comms[0].rank();
    ensure!((allocation.peer(me), allocation.peer(1 - me)) == (Some(allocation.as_ptr()), None));
    for (config, what) in [
        (Config::new().protocol(Protocol::Direct), "the direct protocol"),
        (Config::new().multicast(true), "multicast"),
    ] {
        is_for_nvidia(rig.connect(&config).err().as_ref().and_then(|error| error.downcast_ref()), what)?;
    }
    Ok(())
}

/// The rig starts on the CPU.
pub(crate) fn a_link_that_gives_stale_data_is_refused(rig: &mut Rig, _: &Setup) -> Result<()> {
    let error = rig.comms[0].attach(rig.ranks.start).expect_err("the GPUs were attached").to_string();
    ensure!(error.contains("saw a flag before the data") && error.contains("NCCL_P2P_DISABLE"), "{error}");
    Ok(())
}

/// Each of these conversions is in software there.
pub(crate) fn narrow_floats_have_the_references_bits(rig: &mut Rig, _: &Setup) -> Result<()> {
    use DType::*;
    for dtype in [F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz] {
        let plain = dtype.ops().iter().map(|op| (*op, Variant::Plain));
        for (op, variant) in plain.chain([(Op::Sum, Variant::Premultiplied)]) {
            let (case, seed) = (Case { op, variant, ..Case::sum(dtype, 1001) }, rig.next_seed());
            let trial =
                rig.load_with(case, |rank, _| tutti_reference::awkward(dtype, seed, rank, case.count))?;
            rig.run(&trial)?;
        }
    }
    Ok(())
}
