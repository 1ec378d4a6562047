//! The safe collectives whose shards are all of one length.

use tutti_base::Result;
use tutti_plan::Collective;

use super::call::{self as raw, Kind};
use super::{Element, Input, On, Output, Queue, Reduction};

impl<'a, Q: Queue> On<'_, 'a, Q> {
    /// Copies the root's input to every rank's output.
    #[inline]
    pub fn broadcast<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.separate(Kind { collective: Collective::Broadcast, how: None, root }, input, output, ())
    }

    /// Copies the root's buffer to every other rank's.
    #[inline]
    pub fn broadcast_in_place<T: Element>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.in_place(Kind { collective: Collective::Broadcast, how: None, root }, data, ())
    }

    /// Copies the input of rank `r` to shard `r` of every rank's output.
    #[inline]
    pub fn all_gather<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        self.separate(Kind { collective: Collective::AllGather, how: None, root: 0 }, input, output, ())
    }

    /// [`Self::all_gather`] from this rank's own shard.
    #[inline]
    pub fn all_gather_in_place<T: Element>(self, data: &'a mut (impl Output<T, Q> + ?Sized)) -> Result<()> {
        self.in_place(Kind { collective: Collective::AllGather, how: None, root: 0 }, data, ())
    }

    /// Copies the input of rank `r` to shard `r` of the root's output.
    #[inline]
    pub fn gather<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.separate(Kind { collective: Collective::Gather, how: None, root }, input, output, ())
    }

    /// [`Self::gather`] from this rank's own shard. Every rank's buffer has all shards.
    #[inline]
    pub fn gather_in_place<T: Element>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.in_place(Kind { collective: Collective::Gather, how: None, root }, data, ())
    }

    /// Copies shard `r` of the root's input to the output of rank `r`.
    #[inline]
    pub fn scatter<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.separate(Kind { collective: Collective::Scatter, how: None, root }, input, output, ())
    }

    /// [`Self::scatter`] into this rank's own shard. Every rank's buffer has all shards.
    #[inline]
    pub fn scatter_in_place<T: Element>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.in_place(Kind { collective: Collective::Scatter, how: None, root }, data, ())
    }

    /// Copies shard `r` of the input of rank `s` to shard `s` of the output of rank `r`.
    #[inline]
    pub fn all_to_all<T: Element>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<T, Q> + ?Sized),
    ) -> Result<()> {
        self.separate(Kind { collective: Collective::AllToAll, how: None, root: 0 }, input, output, ())
    }

    /// Combines all ranks' inputs, element by element, into every rank's output.
    #[inline]
    pub fn all_reduce<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.separate(
            Kind { collective: Collective::AllReduce, how: Some(how), root: 0 },
            input,
            output,
            guard,
        )
    }

    /// [`Self::all_reduce`], with one buffer as both input and output.
    #[inline]
    pub fn all_reduce_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.in_place(Kind { collective: Collective::AllReduce, how: Some(how), root: 0 }, data, guard)
    }

    /// Combines all ranks' inputs into the root's output.
    #[inline]
    pub fn reduce<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        op: R,
        root: usize,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.separate(Kind { collective: Collective::Reduce, how: Some(how), root }, input, output, guard)
    }

    /// [`Self::reduce`] into the root's buffer. The others are left as they are.
    #[inline]
    pub fn reduce_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: R,
        root: usize,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.in_place(Kind { collective: Collective::Reduce, how: Some(how), root }, data, guard)
    }

    /// Combines shard `r` of all ranks' inputs into the output of rank `r`.
    #[inline]
    pub fn reduce_scatter<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.separate(
            Kind { collective: Collective::ReduceScatter, how: Some(how), root: 0 },
            input,
            output,
            guard,
        )
    }

    /// [`Self::reduce_scatter`] into this rank's own shard. The other shards are left as they are.
    #[inline]
    pub fn reduce_scatter_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.in_place(Kind { collective: Collective::ReduceScatter, how: Some(how), root: 0 }, data, guard)
    }

    /// Combines the inputs of ranks 0 to `r` into the output of rank `r`. That has the bits of an all-reduce among just those ranks.
    #[inline]
    pub fn scan<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.separate(Kind { collective: Collective::Scan, how: Some(how), root: 0 }, input, output, guard)
    }

    /// [`Self::scan`], with one buffer as both input and output.
    #[inline]
    pub fn scan_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.in_place(Kind { collective: Collective::Scan, how: Some(how), root: 0 }, data, guard)
    }

    /// Combines the inputs of the ranks below `r` into the output of rank `r`. That of rank 0 is left as it is.
    #[inline]
    pub fn exclusive_scan<T: Element, R: Reduction<'a, T, Q>>(
        self,
        input: &'a (impl Input<T, Q> + ?Sized),
        output: &'a mut (impl Output<R::Out, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.separate(
            Kind { collective: Collective::ExclusiveScan, how: Some(how), root: 0 },
            input,
            output,
            guard,
        )
    }

    /// [`Self::exclusive_scan`], with one buffer as both input and output.
    #[inline]
    pub fn exclusive_scan_in_place<T: Element, R: Reduction<'a, T, Q, Out = T>>(
        self,
        data: &'a mut (impl Output<T, Q> + ?Sized),
        op: R,
    ) -> Result<()> {
        let (how, guard) = op.lend(self.queue)?;
        self.in_place(Kind { collective: Collective::ExclusiveScan, how: Some(how), root: 0 }, data, guard)
    }

    /// Completes on no rank before all have reached it. On a stream it does not block the host.
    pub fn barrier(self) -> Result<()> {
        self.submit(raw::Call::barrier(), ())
    }
}
