//! The rules of a shrink, which the agreements in shared memory and over the network share. Of two groups that cannot reach each
//! other, at most one may go on.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tutti_base::log::log;
use tutti_base::wait::Due;
use tutti_base::{Error, ErrorKind, Result};
use tutti_plan::name_ranks;

use crate::node::Control;

impl Control {
    /// Fails if a rank has been aborted since its shrink began, when its count of them was `aborts`.
    pub fn check_shrink_goes_on(&self, rank: usize, aborts: u32) -> Result<()> {
        if self.aborts(rank) != aborts {
            return Err(Error::new(ErrorKind::Aborted, "shrink: aborted").on_rank(self.name(rank)));
        }
        Ok(())
    }

    /// The ranks that a timeout has named.
    pub(crate) fn suspects(&self) -> Vec<usize> {
        match self.check() {
            Err(cause) if cause.kind() == ErrorKind::Timeout => cause.ranks().to_vec(),
            _ => Vec::new(),
        }
    }

    /// Fails the communicator, so that ranks which did not come to its shrink find that they are left out.
    pub(crate) fn go_on_without(&self, absent: Vec<usize>, waited: Duration) {
        let message = format!("shrink: {} did not come within {waited:?}", name_ranks(&absent));
        log!(WARN, "{message}, so the others go on alone");
        self.fail(Error::new(ErrorKind::Timeout, message).blaming(absent), 0);
    }
}

pub(crate) fn warn_of_absent(due: &Due, absent: &[usize]) {
    if let Due::Warning(waited) = due {
        log!(WARN, "shrink has waited {waited:?} so far for {}", name_ranks(absent));
    }
}

pub(crate) fn left_out(rank: usize, members: &[usize]) -> Error {
    let message = format!("shrink: rank {rank} is left out; that leaves {}", name_ranks(members));
    Error::new(ErrorKind::LeftOut, message).blaming([rank])
}

/// The ranks that a shrink would leave out, and that could go on as a job of their own. Those that have ended, that the
/// caller lists, or that are stopped on a survivor's host cannot.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Rivals {
    count: usize,
    /// Whether one of them is below all survivors, which decides a tie.
    has_lowest: bool,
}

impl Rivals {
    /// Both lists are ascending.
    pub(crate) fn of(survivors: &[usize], absent: &[usize]) -> Self {
        Self {
            count: absent.len(),
            has_lowest: absent.first().is_some_and(|first| survivors.first().is_none_or(|own| first < own)),
        }
    }

    /// With those of an earlier shrink.
    pub(crate) fn and(self, earlier: Self) -> Self {
        Self { count: self.count + earlier.count, has_lowest: self.has_lowest || earlier.has_lowest }
    }

    pub(crate) fn outnumber(self, survivors: usize) -> bool {
        self.count > survivors || self.count == survivors && self.has_lowest
    }
}

pub(crate) fn no_quorum(survivors: &[usize], absent: &[usize]) -> Error {
    let message = format!(
        "shrink: no quorum: {} came, but {} did not, and may go on as another job; to go on as a minority, list the absent \
         ranks: `shrink_without(error.ranks())`, or in Python `shrink(error.ranks)`",
        name_ranks(survivors),
        name_ranks(absent)
    );
    Error::new(ErrorKind::NoQuorum, message).blaming(absent.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::Rivals;

    #[test]
    fn of_any_two_sides_exactly_one_goes_on() {
        for (size, side) in (2..9).flat_map(|size| (1..(1u32 << size) - 1).map(move |side| (size, side))) {
            let (one, other): (Vec<usize>, Vec<_>) = (0..size).partition(|rank| side >> rank & 1 == 1);
            let goes_on = |own: &[usize], absent| !Rivals::of(own, absent).outnumber(own.len());
            assert_ne!(goes_on(&one, &other), goes_on(&other, &one), "{one:?}");
            assert!(one.len() <= other.len() || goes_on(&one, &other));
            assert!(one.len() != other.len() || goes_on(&one, &other) == one.contains(&0));
        }
    }
}
