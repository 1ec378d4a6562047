//! The rank that hosts set-up is stopped for a while. The ranks that wait for it meanwhile must not get the blame.

use std::io::{BufRead, BufReader};
use std::process::Child;
use std::thread::sleep;
use std::time::Duration;

use crate::child::{assert_says, is_parent, start};

fn rank(rank: usize, job: &str, timeout: &str) -> Child {
    let token = format!("{job}{}", std::process::id());
    start(
        "sum",
        "exec 2>&1",
        &format!("RANK={rank} WORLD_SIZE=3 TUTTI_TOKEN={token} TUTTI_TIMEOUT={timeout}"),
    )
}

/// Returns it after half of its timeout.
fn once_it_warns(mut child: Child) -> Child {
    let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("set-up has waited")));
    child
}

fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes no pointer, and the child has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

fn stopped_in_set_up(number: usize, job: &str) -> Child {
    let child = once_it_warns(rank(number, job, "4"));
    signal(&child, libc::SIGSTOP);
    child
}

#[test]
fn it_admits_all_that_still_wait() {
    if !is_parent() {
        return;
    }
    let [root, slow] = [0, 2].map(|number| stopped_in_set_up(number, "admits"));
    let overdue = once_it_warns(rank(1, "admits", "1"));
    sleep(Duration::from_millis(550));
    signal(&root, libc::SIGCONT);
    sleep(Duration::from_millis(50));
    signal(&slow, libc::SIGCONT);
    [root, overdue, slow].into_iter().for_each(|child| assert_says(child, " has 6"));
}

#[test]
fn it_takes_the_blame_for_those_that_gave_up() {
    if !is_parent() {
        return;
    }
    let root = stopped_in_set_up(0, "blame");
    assert_says(rank(1, "blame", "0.1"), "the rank that hosts it");
    signal(&root, libc::SIGCONT);
    assert_says(root, "set-up: rank 0 stopped answering");
}

#[test]
fn it_names_those_that_never_came() {
    if !is_parent() {
        return;
    }
    let root = stopped_in_set_up(0, "never");
    sleep(Duration::from_millis(1200));
    signal(&root, libc::SIGCONT);
    assert_says(root, "ranks 1 and 2 did not come");
}
