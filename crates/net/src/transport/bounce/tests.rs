//! Bodies pass through the right slots. The GPU and the network are plain memory here, and both are as late as they may be.

use std::sync::Mutex;

use tutti_base::Result;
use tutti_base::op::{HostPtr, Lent};
use tutti_base::sync::lock;
use tutti_plan::hosts::Branch;

use super::*;
use crate::connection::copy;

/// It makes one copy whenever it is asked about one that it has not made.
#[derive(Default)]
struct LateKernel(Mutex<(Vec<[usize; 3]>, usize)>);

impl MemoryOps<DevicePtr> for LateKernel {
    unsafe fn copy(&self, from: DevicePtr, to: DevicePtr, bytes: usize) -> Result<Sequence> {
        let (copies, _) = &mut *lock(&self.0);
        copies.push([from.addr(), to.addr(), bytes]);
        Ok(Sequence(copies.len() as u64))
    }

    fn is_done(&self, Sequence(wanted): Sequence) -> bool {
        let (copies, done) = &mut *lock(&self.0);
        let is_done = *done as u64 >= wanted;
        if let Some(&[from, to, bytes]) = copies.get(*done).filter(|_| !is_done) {
            // SAFETY: the test keeps all its memory.
            unsafe { copy(from, to, bytes) };
            *done += 1;
        }
        is_done
    }

    unsafe fn reduce(
        &self,
        _: &Lent<DevicePtr>,
        _: bool,
        _: &[Branch<DevicePtr>],
        _: DevicePtr,
        _: usize,
    ) -> Result<()> {
        unreachable!()
    }

    fn counts(&self, _: &Lent<DevicePtr>, _: Direction) -> Result<Vec<u64>> {
        unreachable!()
    }

    fn scratch_bytes(&self) -> usize {
        unreachable!()
    }

    fn scratch(&self, _: usize) -> DevicePtr {
        unreachable!()
    }

    fn lend(&self, _: &mut [u64]) -> Result<DevicePtr> {
        unreachable!()
    }
}

/// It receives what it sends, one piece at a time, and notes both ends of each.
struct LoopBack(PerDirection<VecDeque<Bytes>>, Arc<Mutex<Vec<[Bytes; 2]>>>);

impl Transport for LoopBack {
    unsafe fn start_bulk(&mut self, direction: Direction, body: Bytes) {
        self.0[direction].push_back(body);
    }

    fn progress_bulk(&mut self) -> io::Result<bool> {
        if Direction::BOTH.iter().any(|direction| self.0[*direction].is_empty()) {
            return Ok(false);
        }
        let [from, to] = [&mut self.0.send, &mut self.0.receive].map(|open| open.pop_front().unwrap());
        assert_eq!(from.len(), to.len());
        // SAFETY: the test keeps all its memory.
        unsafe { copy(from.start, to.start, to.len()) };
        lock(&self.1).push([from, to]);
        Ok(true)
    }

    fn open_bulk(&self, direction: Direction) -> usize {
        self.0[direction].len()
    }

    unsafe fn write(&mut self, _: [&Bytes; 2]) -> io::Result<usize> {
        unreachable!()
    }

    unsafe fn read(&mut self, _: &Bytes) -> io::Result<usize> {
        unreachable!()
    }

    fn is_bulk(&self, _: usize) -> bool {
        true
    }

    fn watch(&mut self, _: bool, _: bool, _: &mut PollSet) {}
}

#[test]
fn a_stall_that_is_over_causes_no_sleep() {
    let (input, mut output) = ([7u8], [0u8]);
    let kernel = Arc::new(LateKernel::default());
    let buffers = DeviceBuffers {
        on_host: HostPtr::new(0),
        on_device: DevicePtr::new(0),
        direct: Default::default(),
        gpu: None,
    };
    let network = Box::new(LoopBack(Default::default(), Arc::default()));
    let mut bounce = Bounce::new(network, kernel.clone(), buffers, Slots { start: 0, size: 0 });
    let [from, to] =
        [input.as_ptr().expose_provenance(), output.as_mut_ptr().expose_provenance()].map(DevicePtr::new);
    // SAFETY: both bytes outlive the kernel.
    let sequence = unsafe { kernel.copy(from, to, 1) }.unwrap();
    assert!(!bounce.is_done(sequence));

    // The first poll ends at once, and the next is left to the sockets.
    for expected in [Duration::ZERO, Duration::MAX] {
        let mut poll_set = PollSet::new(Duration::MAX);
        bounce.watch(true, true, &mut poll_set);
        assert_eq!(poll_set.longest(), expected);
    }
}

#[test]
fn only_long_pieces_go_direct_and_only_the_ways_that_may() {
    const SIZE: usize = 2 * DIRECT_FROM;
    let address = |memory: &mut [u8]| memory.as_mut_ptr().expose_provenance();
    for may in [[false, false], [true, false], [true, true]] {
        let [mut pinned, mut twins] = [(); 2].map(|()| vec![0xee; 2 * (BULK_SLOTS + 1) * SIZE]);
        let mut input = Vec::from_iter((0..30 * SIZE + 5).map(|at| (at % 251) as u8));
        let mut output = vec![0xdd; input.len() + 1];
        let (on_host, on_gpu) = (address(&mut pinned), address(&mut twins));
        let [send, receive] = may.map(|may| may.then_some(DevicePtr::new(on_gpu)));
        let direct = PerDirection { send, receive };
        let buffers = DeviceBuffers {
            on_host: HostPtr::new(on_host),
            on_device: DevicePtr::new(on_host),
            direct,
            gpu: None,
        };
        let (kernel, moves) = (Arc::new(LateKernel::default()), Arc::default());
        let network = Box::new(LoopBack(Default::default(), Arc::clone(&moves)));
        let mut bounce = Bounce::new(network, kernel.clone(), buffers, Slots { start: 0, size: SIZE });
        for body in [0..11 * SIZE + 3, 11 * SIZE + 3..input.len()] {
            for (direction, start) in
                [(Direction::Send, address(&mut input)), (Direction::Receive, address(&mut output))]
            {
                // SAFETY: the buffers outlive the transport.
                unsafe { bounce.start_bulk(direction, start + body.start..start + body.end) };
            }
        }
        (0..1000).for_each(|_| _ = bounce.progress_bulk().unwrap());
        assert_eq!(Direction::BOTH.map(|direction| bounce.open_bulk(direction)), [0, 0]);
        let copies = Sequence(lock(&kernel.0).0.len() as u64);
        while !kernel.is_done(copies) {}
        assert!(output[..input.len()] == input && output[input.len()] == 0xdd);
        assert_eq!(lock(&moves).len(), 32);
        for ends in &*lock(&moves) {
            let are_direct = ends.each_ref().map(|end| (on_gpu..on_gpu + twins.len()).contains(&end.start));
            assert_eq!(are_direct, may.map(|may| may && ends[0].len() == SIZE));
        }
    }
}
