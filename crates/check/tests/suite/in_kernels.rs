//! Calls that users' kernels make through `tutti.cuh`. None of these tests launches a kernel of the library's collectives.

use std::ffi::c_void;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use tutti::raw::{Allocation, KernelLaunch, TeamHandle, load_kernel};
use tutti::{Atomic, Compare, Config, DType, ErrorKind, GpuSymmetric, Heap, Op};
use tutti_check::heap::heap_of;
use tutti_check::matrix::{Checked, Choice, Matrix};
use tutti_check::memory::Place;
use tutti_check::{Collective, Kind, Rig, Scope, Shape};

use crate::failures::expect;
use crate::heap::{assert_refused, at, read, run_matrix, write};
use crate::setups::Setup;

const SCOPES: [Scope; 3] = [Scope::Block, Scope::Warp, Scope::Thread];

/// A kernel of `in_kernels.cuh`, with zeroed words.
struct Kernel<'a> {
    heap: &'a Heap<'a>,
    function: *mut c_void,
    words: Allocation,
}

impl<'a> Kernel<'a> {
    fn new(heap: &'a Heap<'a>, name: &str) -> Result<Self> {
        let function =
            load_kernel(heap.world().device().context("no GPU")?, include_str!("in_kernels.cuh"), name)?;
        // An allocation waits for all PEs, so none launches before all have loaded.
        Ok(Self { heap, function, words: heap.allocate(8 << 16, 1)? })
    }

    fn launch(
        &self,
        rig: &Rig,
        team: TeamHandle,
        [blocks, threads]: [u32; 2],
        argument: i32,
    ) -> tutti::Result<()> {
        let words = self.words.as_ptr();
        let arguments = [(&raw const team).cast(), (&raw const words).cast(), (&raw const argument).cast()];
        let launch = KernelLaunch::new(self.function, [blocks, 1, 1], [threads, 1, 1], arguments.as_ptr());
        // SAFETY: these are the kernel's arguments, and every test waits for it.
        unsafe { self.heap.launch(&launch, rig.places[0].stream().unwrap().handle()) }
    }

    fn verify(&self, rig: &Rig) -> Result<()> {
        rig.finish()?;
        let verdict = read::<u64>(self.heap, at(&self.words, 0), 2)?;
        ensure!(verdict == [0, 1], "the kernel's count of wrong values and its end mark are {verdict:?}");
        Ok(())
    }
}

pub(crate) fn every_collective_scope_and_team(rig: &mut Rig, _: &Setup) -> Result<()> {
    let usual = Matrix {
        scope: SCOPES.to_vec(),
        dtypes: vec![DType::F32],
        ops: vec![Op::Sum],
        root: vec![1],
        ..Matrix::default()
    };
    run_matrix(
        rig,
        Matrix {
            full: true,
            count: vec![133],
            protocol: vec![Choice::Auto],
            misaligned: Some(false),
            ..usual.clone()
        },
    )?;
    // The largest takes several rounds through scratch.
    run_matrix(rig, Matrix { count: vec![0, 1, 4099, 140_003], ..usual })
}

// Each pair of a type and an operator is a compilation of seconds, so one test of all would pass the suite's limit.
pub(crate) fn signed_integers_reduce(rig: &mut Rig, _: &Setup) -> Result<()> {
    use {DType::*, Op::*};
    types_reduce(rig, [(I8, Min), (I16, Product), (I32, Sum), (I64, Max)])
}

pub(crate) fn unsigned_integers_reduce(rig: &mut Rig, _: &Setup) -> Result<()> {
    use {DType::*, Op::*};
    types_reduce(rig, [(U8, Max), (U16, And), (U32, Xor), (U64, Or)])
}

pub(crate) fn floats_reduce(rig: &mut Rig, _: &Setup) -> Result<()> {
    use {DType::*, Op::*};
    types_reduce(rig, [(F16, Max), (BF16, Sum), (F32, Min), (F64, Product)])
}

/// Reduces each type with every operator. The stand-in takes only the operator that stands beside the type.
fn types_reduce(rig: &mut Rig, pairs: [(DType, Op); 4]) -> Result<()> {
    let usual = Matrix {
        full: true,
        collective: [Collective::AllReduce, Collective::ReduceScatter].map(Checked::Collective).to_vec(),
        scope: vec![Scope::Warp],
        team: vec![Shape::World],
        count: vec![1031],
        in_place: Some(false),
        protocol: vec![Choice::Auto],
        ..Matrix::default()
    };
    pairs.into_iter().try_for_each(|(dtype, op)| {
        let ops = if tutti_check::cuda::is_stand_in() { vec![op] } else { Op::ALL.to_vec() };
        run_matrix(rig, Matrix { dtypes: vec![dtype], ops, ..usual.clone() })
    })
}

pub(crate) fn one_sided_calls(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let previous = (rig.ranks.start + rig.size - 1) % rig.size;
    let heap = heap_of(&rig.comms[0])?;
    for threads in [1, 7, 32, 200] {
        let kernel = Kernel::new(&heap, "put_and_get")?;
        write(&heap, at(&kernel.words, 6), &[u64::from(heap.node().rank_of(previous).is_some())])?;
        kernel.launch(rig, heap.world().handle()?, [1, threads], if setup.spans_hosts() { 2 } else { 5 })?;
        kernel.verify(rig)?;
        rig.meet()?;
    }
    Ok(())
}

/// PE 0 frees memory, or loads a kernel, behind kernels that wait for the last PE. That one is on another host, and comes later.
pub(crate) fn a_free_or_a_load_holds_up_no_other_host(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (heap, last) = (heap_of(&rig.comms[0])?, rig.size - 1);
    ensure!(heap.node().size() == 1);
    for (frees, is_atomic) in [(true, 0), (false, 1), (true, 1), (false, 0)] {
        let (first, second) = (Kernel::new(&heap, "take_and_clear")?, Kernel::new(&heap, "put_and_get")?);
        let spare = rig.places[0].allocate(1 << 20)?;
        if heap.pe() == last {
            std::thread::sleep(Duration::from_millis(300));
        }
        first.launch(rig, heap.world().handle()?, [1, 64], is_atomic)?;
        // It makes every kind of call, which takes long.
        let is_thorough = frees && is_atomic == 0;
        if is_thorough {
            second.launch(rig, heap.world().handle()?, [1, 64], 1)?;
        }
        if heap.pe() == 0 && frees {
            // SAFETY: nothing else has it.
            unsafe { Place::new(Some(0))?.stream()?.free(Kind::Plain, spare.address(), spare.len()) }?;
        } else if heap.pe() == 0 {
            load_kernel(0, &format!("extern \"C\" __global__ void late() {{ /* {is_atomic} */ }}"), "late")?;
        }
        first.verify(rig)?;
        if is_thorough {
            second.verify(rig)?;
        }
        rig.meet()?;
        // The launch that was held up runs now.
        std::thread::sleep(Duration::from_millis(100));
        let data = read::<u64>(&heap, at(&first.words, 8), 5000)?;
        ensure!(heap.pe() != 0 || data.iter().all(|word| *word == 0), "a call was made twice");
    }
    rig.meet()
}

pub(crate) fn collectives_follow_each_other(rig: &mut Rig, _: &Setup) -> Result<()> {
    let heap = heap_of(&rig.comms[0])?;
    let reversed = heap.world().split_strided(rig.size - 1, -1, rig.size)?.context("no team")?;
    for (team, threads) in [(heap.world(), 256), (&reversed, 3), (heap.world(), 70)] {
        let kernel = Kernel::new(&heap, "back_to_back")?;
        kernel.launch(rig, team.handle()?, [1, threads], 60)?;
        kernel.verify(rig)?;
        rig.meet()?;
    }
    Ok(())
}

pub(crate) fn a_mistake_reaches_the_host(rig: &mut Rig, setup: &Setup) -> Result<()> {
    use ErrorKind::*;
    let mistakes = [
        (InvalidArgument, "not within this PE's symmetric heap"),
        (InvalidArgument, "4294967296 bytes at"),
        (InvalidArgument, "PE 3 is not one of the 3 PEs"),
        (InvalidArgument, "is not aligned to the 8 bytes"),
        (InvalidArgument, "the root -1 is not one of the team's 3 ranks"),
        (InvalidArgument, "overlap"),
        (InvalidArgument, "9 is not an operator or a comparison"),
        (
            Mismatch,
            "rank 1 called reduce_scatter(sum, u32 x 101), but ranks 0 and 2 called reduce_scatter(sum, u32 x 100)",
        ),
        (Mismatch, "rank 1 called barrier()"),
        (Mismatch, "rank 1 used another scope, algorithm or offset"),
        (Timeout, "rank 1"),
        (InvalidArgument, "the team does not exist"),
        (InvalidArgument, "2 is not an operator"),
    ];
    for (mistake, (kind, words)) in (0..).zip(mistakes) {
        // Across hosts there is only one algorithm.
        if mistake == 9 && setup.spans_hosts() {
            continue;
        }
        rig.connect(&Config::new().timeout(Duration::from_secs(if kind == Timeout { 2 } else { 120 })))?;
        let heap = heap_of(&rig.comms[0])?;
        let kernel = Kernel::new(&heap, "blunder")?;
        let team = if (mistake, heap.pe()) == (11, 1) {
            TeamHandle::none(heap.handle()?)
        } else {
            heap.world().handle()?
        };
        // It is refused if a peer's kernel has failed already.
        let _ = kernel.launch(rig, team, [1, 64], mistake);
        rig.meet()?;
        expect(&heap.world().check().err().context("nothing failed")?, kind, 1, &[words])?;
    }
    rig.connect(&Config::new())?;
    collectives_follow_each_other(rig, setup)
}

/// A kernel may use the team of its host and that of all PEs in turn.
pub(crate) fn a_host_has_its_own_team(rig: &mut Rig, _: &Setup) -> Result<()> {
    let heap = heap_of(&rig.comms[0])?;
    ensure!(heap.node().size() < rig.size);
    for team in [heap.node(), heap.world(), heap.node()] {
        let kernel = Kernel::new(&heap, "back_to_back")?;
        kernel.launch(rig, team.handle()?, [1, 32], 12)?;
        kernel.verify(rig)?;
    }
    rig.meet()
}

/// cudarc remembers only the last stream that has read a buffer, so dropping this one does not wait for the put.
pub(crate) fn a_pending_put_keeps_its_place(rig: &mut Rig, _: &Setup) -> Result<()> {
    let (comm, context) = (&rig.comms[0], cudarc::driver::CudaContext::new(0)?);
    let (heap, [own, held, other]) = (heap_of(comm)?, [(); 3].map(|()| context.new_stream().unwrap()));
    let allocate = || GpuSymmetric::<u32>::in_heap(&heap, &own, 4);
    let (flag, dropped, source) = (allocate()?, allocate()?, own.clone_htod(&[7u32; 4])?);
    heap.on(&held).wait_until((&flag.view(), 0), Compare::Equal, 1)?;
    heap.on(&held).put(&dropped.view(), &source, 0)?;
    heap.on(&other).signal((&dropped.view(), 0), Atomic::Add(0), 0)?;
    drop(dropped);
    let next = allocate()?;
    ensure!(!comm.is_idle_within(Duration::ZERO), "a wait is pending");
    heap.on(&other).signal((&flag.view(), 0), Atomic::Set(1), 0)?;
    comm.synchronize()?;
    ensure!(own.clone_dtoh(&next.view())? == [0; 4], "the put landed in a later allocation");
    Ok(())
}

pub(crate) fn a_grid_must_be_resident(rig: &mut Rig, _: &Setup) -> Result<()> {
    let heap = heap_of(&rig.comms[0])?;
    let kernel = Kernel::new(&heap, "blunder")?;
    let alone = tutti::Communicator::on_devices(&[0])?;
    // SAFETY: the kernel is loaded.
    let resident = |heap: &Heap| unsafe { heap.resident_blocks(kernel.function, 256, 0) };
    let (most, whole) = (resident(&heap)?, resident(&heap_of(&alone[0])?)?);
    ensure!(most == whole / rig.size as u64, "each of {} PEs may have {most} of {whole} blocks", rig.size);
    assert_refused(
        kernel.launch(rig, heap.world().handle()?, [most as u32 + 1, 256], 10),
        "cannot be resident",
    );
    assert_refused(kernel.launch(rig, heap.world().handle()?, [1, 0], 10), "blocks of 0 threads");
    assert_refused(load_kernel(0, "a\0b", "k"), "zero byte");
    if !tutti_check::cuda::is_stand_in() {
        assert_refused(
            load_kernel(0, "extern \"C\" __global__ void known() {}", "unknown"),
            "no extern \"C\" kernel",
        );
    }
    rig.meet()
}

/// With a GPU for each PE, a switch's order of sums differs from the tree's, which shows who made them.
pub(crate) fn multicast_is_used_only_if_asked_for_and_proven(rig: &mut Rig, setup: &Setup) -> Result<()> {
    let can =
        setup.has_own_gpus && !setup.variables.iter().any(|(_, machine)| machine.contains("bad_switch"));
    for is_asked in [false, true] {
        rig.connect(&Config::new().multicast(is_asked))?;
        let heap = heap_of(&rig.comms[0])?;
        ensure!(heap.world().multicasts() == (is_asked && can));
        for algorithm in 0..4 {
            let kernel = Kernel::new(&heap, "order_of_sums")?;
            kernel.launch(rig, heap.world().handle()?, [1, 64], algorithm)?;
            kernel.verify(rig)?;
            let (results, switches) =
                (read::<f32>(&heap, at(&kernel.words, 16), 192)?, is_asked && can && algorithm % 3 == 0);
            ensure!(
                results[..64] == [if switches { 0.0 } else { 1.0 }; 64],
                "algorithm {algorithm} gave {}",
                results[0]
            );
            ensure!(
                results[64] == 1.0 && results[128..] == [-1e8f32 * 1e8; 64],
                "a small sum or a product was wrong"
            );
            rig.meet()?;
        }
    }
    Ok(())
}
