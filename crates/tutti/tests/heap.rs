//! The heap's safe API, on the host. The suite has the raw one, on GPUs too.

use std::time::Duration;

use tutti::raw::Memory;
use tutti::{Atomic, Compare, ErrorKind, Heap, Op, Symmetric};

#[test]
fn views_name_remote_objects() {
    tutti::spawn(3, |comm| {
        let heap = Heap::new(comm, Memory::Host)?;
        let (me, next, previous) = (heap.pe() as i16, (heap.pe() + 1) % 3, (heap.pe() as i16 + 2) % 3);
        let (mut row, flags) = (Symmetric::<i16>::in_heap(&heap, 8)?, Symmetric::<i32>::in_heap(&heap, 3)?);
        row.write(0, &[10 + me, 20 + me])?;
        heap.put_strided(&row.view(3..6)?, &row.view(0..2)?, [2, 1], next)?;
        heap.put_signal(&row.view(7..8)?, &[me], (&flags, 2), Atomic::Add(-4), next)?;
        heap.wait(|| {
            Ok(heap.test((&flags, 0), Compare::Less, 0)? || heap.test((&flags, 2), Compare::Less, 0)?)
        })?;
        assert_eq!(row.to_vec(), [10 + me, 20 + me, 0, 10 + previous, 0, 20 + previous, 0, previous]);
        assert_eq!(heap.atomic((&flags, 2), Atomic::Or(1), heap.pe())?, -4);

        heap.world().barrier()?;
        let mut got = [-1; 4];
        heap.get_strided(&mut got, &row.view(0..2)?, [3, 1], next)?;
        assert_eq!(got, [10 + next as i16, -1, -1, 20 + next as i16]);
        heap.world().barrier()?;
        heap.world().all_reduce_in_place(&mut row, Op::Max)?;
        assert_eq!(row.to_vec(), [12, 22, 0, 12, 0, 22, 0, 2]);
        Ok(())
    })
    .unwrap();
}

#[test]
fn mistakes_are_explained_and_an_object_outlives_its_heap() {
    let comm = tutti::Communicator::local(1).unwrap().remove(0);
    let heap = Heap::new(&comm, Memory::Host).unwrap();
    let (words, outside) =
        (Symmetric::<u32>::in_heap(&heap, 2).unwrap(), Symmetric::<u32>::new(&comm, 2).unwrap());
    for (outcome, why) in [
        (heap.put(&words, &[1, 2, 3], 0), "the destination takes 2 elements, but the source gives 3"),
        (heap.put(&outside, &[1, 2], 0), "not within this PE's symmetric heap"),
        (heap.put_strided(&words, &[1, 2], [0, 1], 0), "not both positive"),
        (heap.put_signal(&words, &[1, 2], (&words, 2), Atomic::Set(1), 0), "word 2 is outside a buffer of 2"),
        (Heap::with_limit(&comm, Memory::Host, usize::MAX).map(drop), "too much"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(why), "{error:?}");
    }
    assert!(Heap::new(&comm, Memory::Gpu).unwrap_err().to_string().contains("call `attach`"));
    heap.signal((&words, 1), Atomic::Xor(9), 0).unwrap();
    drop(heap);
    drop(comm);
    assert_eq!(words.to_vec(), [0, 9]);
}

#[test]
fn a_wait_with_slow_polls_does_not_spin_for_long() {
    let comm = tutti::Config::new().timeout(Duration::from_millis(100)).local(1).unwrap().remove(0);
    let (heap, mut polls) = (Heap::new(&comm, Memory::Host).unwrap(), 0);
    let outcome = heap.wait(|| {
        std::thread::sleep(Duration::from_millis(20));
        polls += 1;
        Ok(false)
    });
    // A whole spin has more.
    assert!(outcome.unwrap_err().kind() == ErrorKind::Timeout && polls < 256, "{polls}");
}
