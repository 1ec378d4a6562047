//! Ranks that wait for each other. It is one test, as another's threads would count as ones that might break a cycle.

use std::time::Duration;

use tutti::{Config, ErrorKind, Source};

#[test]
fn a_cycle_through_a_collective_or_a_receive_from_any_rank_is_named() {
    let error = Config::new().timeout(Duration::from_secs(100)).spawn(3, |comm| match comm.rank() {
        0 => comm.receive_tagged(&mut 0u8, Source::Any, 0).map(drop),
        1 => comm.send_synchronous(&1u8, 2),
        _ => comm.barrier(),
    });
    let error = error.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidUsage && error.to_string().contains("barrier(), for"),
        "{error:?}"
    );
}
