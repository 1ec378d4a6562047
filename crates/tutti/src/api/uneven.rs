//! The safe calls whose shards differ in length.

use std::ops::Range;

use super::on::count_of;
use tutti_base::Result;
use tutti_plan::Collective;

use super::buffer::units;
use super::call::{self as raw, Shards};
use super::{Element, Input, On, Output, Queue, Reduction};

/// The ranges of shards with these lengths that lie end to end.
///
/// ```
/// assert_eq!(tutti::packed([2, 0, 3]), [0..2, 2..2, 2..5]);
/// ```
pub fn packed(counts: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let range = |end: &mut usize, count| Some(std::mem::replace(end, end.saturating_add(count))..*end);
    counts.into_iter().scan(0, range).collect()
}

impl<'a, Q: Queue> On<'_, 'a, Q> {
    fn check_inside(
        &self,
        collective: Collective,
        name: &str,
        len: usize,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        match ranges.iter().enumerate().find(|(_, range)| range.end > len && !range.is_empty()) {
            None => Ok(()),
            Some((peer, range)) => self.refuse(
                collective,
                format!("the range {range:?} for rank {peer} is outside the {name} of {len} elements"),
            ),
        }
    }

    fn check_len(&self, collective: Collective, name: &str, len: usize, needed: Option<usize>) -> Result<()> {
        // A list that is too short to say is refused later.
        match needed.filter(|needed| *needed != len) {
            None => Ok(()),
            Some(needed) => {
                self.refuse(collective, format!("the {name} has {len} elements; give it {needed}"))
            }
        }
    }

    fn gather_shards<T>(
        self,
        input: *const T,
        output: *mut [T],
        shards: &[Range<usize>],
        guards: impl Sized + 'a,
    ) -> Result<()>
    where
        T: Element,
    {
        self.check_inside(Collective::AllGatherV, "output", output.len(), shards)?;
        let call = raw::Call::all_gather_v(input.cast(), output.cast(), shards, T::DTYPE);
        self.submit(raw::Call { shards: Shards::Gathered(shards, size_of::<T>()), ..call }, guards)
    }
}

/// Counts of elements, as a raw call takes them.
fn counted<T: Element>(how: raw::Reduction<'_>, counts: &[usize]) -> Vec<usize> {
    counts.iter().map(|count| count_of::<T>(Some(how), *count)).collect()
}

fn total(counts: &[usize]) -> usize {
    counts.iter().fold(0, |total, count| total.saturating_add(*count))
}

impl<'a, Q: Queue> On<'_, 'a, Q> {
    /// Copies the elements `sends[r]` of the input of rank `s` to `receives[s]` of the output of rank `r`.
    ///
    /// Ranges may be empty, lie in any order and leave gaps. Those of the input may overlap. See [`packed`].
    #[inline]
    pub fn all_to_all_v<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        sends: &[Range<usize>],
        output: &'a mut (impl Output<T, Q> + ?Sized),
        receives: &[Range<usize>],
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        self.check_inside(Collective::AllToAllV, "input", input.len(), sends)?;
        self.check_inside(Collective::AllToAllV, "output", output.len(), receives)?;
        let call = raw::Call::all_to_all_v(input.cast(), sends, output.cast(), receives, T::DTYPE);
        self.submit(
            raw::Call { shards: Shards::Listed([sends, receives], size_of::<T>()), ..call },
            (reading, writing),
        )
    }

    /// An all-to-all-v whose counts are in a buffer, which is read when the call runs: anew in each replay.
    ///
    /// The input holds `send_counts[r]` rows of `width` elements for each rank `r`, end to end. The output gets
    /// those from each rank, end to end, and `receive_counts` their numbers. If the rows do not fit in the input or
    /// the output, the communicator fails, and nothing is written outside the output.
    #[inline]
    pub fn all_to_all_counted<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        send_counts: &'a (impl Input<u64, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        receive_counts: &'a mut (impl Output<u64, Q> + ?Sized),
        width: usize,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        let ((sent, counting), (received, noting)) =
            (send_counts.lend(self.queue), receive_counts.lend_mut(self.queue));
        for (name, len) in
            [("list of counts to send", sent.len()), ("list of counts received", received.len())]
        {
            self.check_len(Collective::AllToAllCounted, name, len, Some(self.comm.size()))?;
        }
        let call = raw::Call::all_to_all_counted(
            (input.cast(), input.len() / width.max(1), sent.cast()),
            (output.cast(), output.len() / width.max(1), received.cast()),
            width.saturating_mul(units::<T>()),
            T::DTYPE,
        );
        self.submit(call, (reading, writing, counting, noting))
    }

    /// Copies the input of rank `r` to the elements `shards[r]` of every rank's output. See [`packed`].
    #[inline]
    pub fn all_gather_v<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        shards: &[Range<usize>],
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        self.check_len(
            Collective::AllGatherV,
            "input",
            input.len(),
            shards.get(self.comm.rank()).map(Range::len),
        )?;
        self.gather_shards(input.cast(), output, shards, (reading, writing))
    }

    /// [`Self::all_gather_v`] from this rank's own shard.
    #[inline]
    pub fn all_gather_v_in_place<T: Element>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        shards: &[Range<usize>],
    ) -> Result<()> {
        let (data, writing) = data.lend_mut(self.queue);
        let own = data.cast::<T>().wrapping_add(shards.get(self.comm.rank()).map_or(0, |shard| shard.start));
        self.gather_shards(own, data, shards, writing)
    }

    /// Copies the input of rank `r` to the elements `shards[r]` of the root's output. See [`packed`].
    ///
    /// Only the root's output and `shards` are used.
    #[inline]
    pub fn gather_v<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        shards: &[Range<usize>],
        root: usize,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        if self.comm.rank() == root {
            self.check_inside(Collective::GatherV, "output", output.len(), shards)?;
        }
        let call = raw::Call::gather_v((input.cast(), 0), output.cast(), shards, T::DTYPE, root);
        self.submit(
            raw::Call { shards: Shards::Rooted(input.len(), shards, size_of::<T>()), ..call },
            (reading, writing),
        )
    }

    /// Copies the elements `shards[r]` of the root's input to the output of rank `r`. See [`packed`].
    ///
    /// Only the root's input and `shards` are used.
    #[inline]
    pub fn scatter_v<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        shards: &[Range<usize>],
        output: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        if self.comm.rank() == root {
            self.check_inside(Collective::ScatterV, "input", input.len(), shards)?;
        }
        let call = raw::Call::scatter_v(input.cast(), shards, (output.cast(), 0), T::DTYPE, root);
        self.submit(
            raw::Call { shards: Shards::Rooted(output.len(), shards, size_of::<T>()), ..call },
            (reading, writing),
        )
    }

    /// [`Self::reduce_scatter`] of an input that holds `counts[r]` elements for each rank `r`, end to end.
    #[inline]
    pub fn reduce_scatter_v<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        counts: &[usize],
        op: R,
    ) -> Result<()> {
        let ((input, reading), (output, writing)) = (input.lend(self.queue), output.lend_mut(self.queue));
        self.check_len(Collective::ReduceScatterV, "input", input.len(), Some(total(counts)))?;
        self.check_len(
            Collective::ReduceScatterV,
            "output",
            output.len(),
            counts.get(self.comm.rank()).copied(),
        )?;
        let (how, guard) = op.lend(self.queue)?;
        let counts = &counted::<T>(how, counts);
        self.submit(
            raw::Call::reduce_scatter_v(input.cast(), output.cast(), counts, T::DTYPE, how),
            (reading, writing, guard),
        )
    }

    /// [`Self::reduce_scatter_v`] into this rank's own shard. The other shards are left as they are.
    #[inline]
    pub fn reduce_scatter_v_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        counts: &[usize],
        op: R,
    ) -> Result<()> {
        let ((data, writing), (how, guard)) = (data.lend_mut(self.queue), op.lend(self.queue)?);
        self.check_len(Collective::ReduceScatterV, "buffer", data.len(), Some(total(counts)))?;
        let own = data.cast::<T>().wrapping_add(total(&counts[..self.comm.rank().min(counts.len())]));
        let counts = &counted::<T>(how, counts);
        self.submit(
            raw::Call::reduce_scatter_v(data.cast(), own.cast(), counts, T::DTYPE, how),
            (writing, guard),
        )
    }
}
