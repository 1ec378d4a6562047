//! The safe API's transfers, uneven collectives, operators and non-blocking calls, on the host.

use std::time::Duration;

use half::bf16;
use tutti::{
    Communicator, Config, Element, ErrorKind, Group, Host, Op, Operator, Premultiplied, PremultipliedBy,
    Result, ToF32, packed,
};

fn spawn(size: usize, body: impl Fn(&tutti::Communicator) -> Result<()> + Sync) {
    Config::new().timeout(Duration::from_secs(20)).spawn(size, body).unwrap();
}

#[track_caller]
fn assert_refused(outcome: Result<()>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words), "{error:?}");
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
struct Point(u16, u16, u16);

// SAFETY: it is three integers.
unsafe impl Element for Point {}

#[test]
fn uneven_calls_carry_a_users_type() {
    spawn(2, |comm| {
        let (rank, gap) = (comm.rank(), Point(9, 9, 9));
        let point = |rank: usize, at: u16| Point(rank as u16, at, 7);
        let (input, mut output) = ([0, 1, 2].map(|at| point(rank, at)), [gap; 5]);
        comm.all_to_all_v(&input, &[2..3, 0..2], &mut output, &[3..4 + rank, 0..1 + rank])?;
        let expected = [
            [point(1, 2), gap, gap, point(0, 2), gap],
            [point(1, 0), point(1, 1), gap, point(0, 0), point(0, 1)],
        ];
        assert_eq!(output, expected[rank]);

        let mut data = [0, 1, 2, 3].map(|at| point(rank, at));
        comm.all_gather_v_in_place(&mut data, &[3..4, 0..2])?;
        assert_eq!(data, [point(1, 0), point(1, 1), point(rank, 2), point(0, 3)]);

        let (mut output, mut counts) = ([gap; 5], [9; 2]);
        comm.all_to_all_counted(&input, &[rank as u64, 2], &mut output, &mut counts, 1)?;
        assert_eq!((counts, output[0]), [([0, 1], point(1, 0)), ([2, 2], point(0, 0))][rank]);

        let mut data = [0, 1, 2].map(|at| point(rank, at));
        let join = Operator::new("join", |a: Point, b: Point| Point(a.0, a.1 + b.1, b.0));
        comm.reduce_scatter_v_in_place(&mut data, &[1, 2], &join)?;
        assert_eq!(data[2 * rank], Point(0, 4 * rank as u16, 1));
        assert_refused(comm.all_reduce_in_place(&mut data, Op::Sum), "pass an `Operator`");
        Ok(())
    });
}

#[test]
fn arrays_and_lone_numbers_are_elements() {
    spawn(3, |comm| {
        let rank = comm.rank();
        let (mut below, mut count) = (99, rank + 1);
        comm.exclusive_scan(&count, &mut below, Op::Sum)?;
        comm.all_reduce_in_place(&mut count, Op::Sum)?;
        assert_eq!((below, count), ([99, 1, 3][rank], 6));

        let (own, shards) = (vec![[rank as f64, 1.0]; rank], packed([0, 1, 2]));
        let (mut all, mut back) = (vec![[9.0; 2]; 3 * usize::from(rank == 1)], vec![[9.0; 2]; rank]);
        comm.gather_v(&own, &mut all, &shards, 1)?;
        assert!(rank != 1 || all == [[1.0, 1.0], [2.0, 1.0], [2.0, 1.0]]);
        comm.scatter_v(&all, &shards, &mut back, 1)?;
        assert_eq!(back, own);
        comm.reduce_scatter_v(&[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], &mut back, &[0, 1, 2], Op::Sum)?;
        assert_eq!(back, [&[][..], &[[3.0, 6.0]], &[[9.0, 12.0], [15.0, 18.0]]][rank]);
        assert_refused(comm.scan_in_place(&mut 1.0, Op::Average), "a scan has no average");
        assert_refused(
            comm.all_reduce_in_place(&mut back, Premultiplied([1.0; 2])),
            "a scalar is one number",
        );
        Ok(())
    });
}

#[test]
fn scalars_wide_results_and_bools() {
    spawn(2, |comm| {
        let (rank, mut wide) = (comm.rank(), [0.0]);
        let mut data = [3, 4];
        comm.all_reduce_in_place(&mut data, Premultiplied([10, 100][rank]))?;
        comm.all_reduce_in_place(&mut data, PremultipliedBy(&[rank as i32 + 1]))?;
        assert_eq!(data, [990, 1320]);
        comm.all_reduce(&[bf16::from_f32([256.0, 1.0][rank])], &mut wide, ToF32(Op::Sum))?;
        assert_eq!(wide, [257.0]);
        let mut flags = [false, rank == 0, true];
        comm.all_reduce_in_place(&mut flags, Op::Sum)?;
        assert_eq!(flags, [false, true, true]);
        assert_refused(comm.all_reduce_in_place(&mut flags, Op::Average), "for numbers only");
        assert_refused(comm.all_reduce(&[1.0], &mut wide, ToF32(Op::Sum)), "only f16 and bf16");
        Ok(())
    });
}

#[test]
fn bad_ranges_and_peers_are_named_and_write_nothing() {
    spawn(2, |comm| {
        let (rank, input, mut output) = (comm.rank(), [1u8; 4], [7; 4]);
        let mut exchange =
            |sends: &[_], receives: &[_]| comm.all_to_all_v(&input, sends, &mut output, receives);
        let halves = packed([2, 2]);
        assert_refused(
            exchange(&[0..2, 3..5], &halves),
            &format!("on rank {rank}: the range 3..5 for rank 1 is outside the input of 4"),
        );
        assert_refused(exchange(&halves, &[0..2, 1..3]), "0..2 for rank 0 and 1..3 for rank 1 overlap");
        assert_refused(exchange(&halves, &packed([1, 1])), "sends 2 elements to itself, but expects 1");
        assert_refused(exchange(&halves, &halves[..1]), "give one for each of 2 ranks");
        assert_refused(
            comm.reduce_scatter_v(&input, &mut output, &[usize::MAX, 4], Op::Sum),
            "the input has 4 elements",
        );
        assert_refused(comm.send(&input, 2), "send(u8 x 4, to rank 2) on rank");
        assert_refused(comm.send_synchronous(&input, rank), "put both ends in one group");
        assert_refused(comm.receive(&mut output, rank), "put both ends in one group");
        assert_eq!(output, [7; 4]);
        comm.barrier()
    });
}

#[test]
fn started_calls_keep_their_order_and_progress_together() {
    spawn(3, |comm| {
        let (rank, len) = (comm.rank(), 1 << 20);
        let data = |rank: usize| (0..len).map(|at| (3 * at + rank) as u32).collect::<Vec<_>>();
        let send = comm.start(data(rank), |on, data| on.send(data, (rank + 1) % 3));
        let first = comm.start([rank as u8 + 1], |on, data| on.all_reduce_in_place(data, Op::Sum));
        let mut receive = comm.start(vec![0; len], |on, data| on.receive(data, (rank + 2) % 3));
        let mut second = [rank as u8];
        comm.all_reduce_in_place(&mut second, Op::Max)?;
        // Only the background moves these.
        while !receive.is_done() {
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(receive.wait()? == data((rank + 2) % 3) && send.wait()? == data(rank));
        assert_eq!((first.wait()?, second), ([6], [2]));

        let own = comm.start([0u8], |on, data| on.receive(data, rank));
        comm.send(&[5u8], rank)?;
        assert_eq!(own.wait()?, [5]);
        let (kept, outcome) =
            comm.start(vec![1.0f32], |on, data| on.all_reduce_in_place(data, Op::Xor)).settle();
        assert_refused(outcome, "for integers only");
        assert_eq!(kept, [1.0]);
        std::mem::forget(comm.start(vec![1; len], |on, data| on.all_reduce_in_place(data, Op::Sum)));
        Ok(())
    });
}

#[test]
fn a_nested_group_starts_with_the_outer_one_or_never() {
    spawn(3, |comm| {
        let (shards, mut own) = ([[10], [11], [12]], [0]);
        let mut forgotten = Group::new();
        forgotten.on(comm, &Host).send(&[99], 0)?;
        std::mem::forget(forgotten);
        let (mut outer, mut inner) = (Group::new(), Group::new());
        for (to, shard) in shards.iter().enumerate().filter(|_| comm.rank() == 0) {
            inner.on(comm, &Host).send(shard, to)?;
        }
        outer.nest(inner);
        outer.on(comm, &Host).receive(&mut own, 0)?;
        outer.launch()?;
        assert_eq!(own, shards[comm.rank()]);
        Ok(())
    });
}

#[test]
fn other_traffic_does_not_hide_a_silent_rank() {
    let outcome = Config::new().timeout(Duration::from_millis(500)).spawn(3, |comm| {
        let chatter = || loop {
            std::thread::sleep(Duration::from_millis(5));
            match comm.rank() {
                0 => comm.receive(&mut [0u8], 1),
                1 => comm.send(&[1u8], 0),
                _ => comm.check(),
            }?;
        };
        std::thread::scope(|scope| {
            (comm.rank() == 0).then(|| scope.spawn(|| comm.receive(&mut [0u8], 2)));
            chatter()
        })
    });
    let error = outcome.map(|_: Vec<()>| ()).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]), "{error}");
}

#[test]
fn an_operator_that_panics_fails_every_rank() {
    spawn(2, |comm| {
        let rank = comm.rank();
        let add =
            Operator::new(
                "add",
                move |a: u32, b| if rank == 1 { std::panic::resume_unwind(Box::new(())) } else { a + b },
            );
        let error = comm.all_reduce_in_place(&mut vec![1; 1 << 20], &add).unwrap_err();
        assert_eq!(error.to_string(), "call 1: rank 1: operator `add` panicked");
        Ok(())
    });
}

#[test]
fn an_offer_shows_until_it_is_received() {
    let ranks = Communicator::local(2).unwrap();
    for (from, len) in [(0, 1), (0, 0), (1, 3), (0, 1 << 20), (0, 2)] {
        assert!((0..3).all(|rank| !ranks[1].has_send_from(rank)));
        let sending = ranks[from].start(vec![7u8; len], |on, data| on.send(data, 1));
        while !ranks[1].has_send_from(from) {
            std::thread::yield_now();
        }
        assert!(!ranks[1].has_send_from(1 - from) && !ranks[0].has_send_from(1));
        ranks[1].receive(&mut vec![0u8; len], from).unwrap();
        sending.wait().unwrap();
    }
}
