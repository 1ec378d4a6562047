//! Each call of [`On`] again, for host memory.

use std::ops::Range;

use tutti_base::Result;

#[cfg(doc)]
use super::On;
use super::{Element, Host, Input, Output, Reduction};
use crate::Communicator;

/// These return when they are complete.
impl Communicator {
    /// [`On::broadcast`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut copy = [0; 2];
    ///     comm.broadcast(&[comm.rank(), 7], &mut copy, 2)?;
    ///     assert_eq!(copy, [2, 7]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn broadcast<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).broadcast(input, output, root)
    }

    /// [`On::broadcast_in_place`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut seed = if comm.rank() == 0 { 42u64 } else { 0 };
    ///     comm.broadcast_in_place(&mut seed, 0)?;
    ///     assert_eq!(seed, 42);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn broadcast_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).broadcast_in_place(data, root)
    }

    /// [`On::all_gather`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut all = [0; 3];
    ///     comm.all_gather(&[10 * comm.rank()], &mut all)?;
    ///     assert_eq!(all, [0, 10, 20]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_gather<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
    ) -> Result<()> {
        self.on(&Host).all_gather(input, output)
    }

    /// [`On::all_gather_in_place`] on host memory.
    #[inline]
    pub fn all_gather_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
    ) -> Result<()> {
        self.on(&Host).all_gather_in_place(data)
    }

    /// [`On::gather`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut all = [0; 3];
    ///     comm.gather(&[10 * comm.rank()], &mut all, 0)?;
    ///     if comm.rank() == 0 {
    ///         assert_eq!(all, [0, 10, 20]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn gather<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).gather(input, output, root)
    }

    /// [`On::gather_in_place`] on host memory.
    #[inline]
    pub fn gather_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).gather_in_place(data, root)
    }

    /// [`On::scatter`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut own = [0];
    ///     comm.scatter(&[0, 10, 20], &mut own, 0)?;
    ///     assert_eq!(own, [10 * comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn scatter<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).scatter(input, output, root)
    }

    /// [`On::scatter_in_place`] on host memory.
    #[inline]
    pub fn scatter_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).scatter_in_place(data, root)
    }

    /// [`On::all_to_all`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let (me, mut received) = (comm.rank(), [0; 3]);
    ///     comm.all_to_all(&[10 * me, 10 * me + 1, 10 * me + 2], &mut received)?;
    ///     assert_eq!(received, [me, 10 + me, 20 + me]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_to_all<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
    ) -> Result<()> {
        self.on(&Host).all_to_all(input, output)
    }

    /// [`On::all_reduce`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut sums = [0.0; 2];
    ///     comm.all_reduce(&[comm.rank() as f32, 1.0], &mut sums, Op::Sum)?;
    ///     assert_eq!(sums, [3.0, 3.0]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_reduce<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).all_reduce(input, output, op)
    }

    /// [`On::all_reduce_in_place`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut highest = comm.rank();
    ///     comm.all_reduce_in_place(&mut highest, Op::Max)?;
    ///     assert_eq!(highest, 2);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_reduce_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).all_reduce_in_place(data, op)
    }

    /// [`On::reduce`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut sum = [0];
    ///     comm.reduce(&[comm.rank()], &mut sum, Op::Sum, 0)?;
    ///     if comm.rank() == 0 {
    ///         assert_eq!(sum, [3]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn reduce<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        op: R,
        root: usize,
    ) -> Result<()> {
        self.on(&Host).reduce(input, output, op, root)
    }

    /// [`On::reduce_in_place`] on host memory.
    #[inline]
    pub fn reduce_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
        root: usize,
    ) -> Result<()> {
        self.on(&Host).reduce_in_place(data, op, root)
    }

    /// [`On::reduce_scatter`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut own = [0];
    ///     comm.reduce_scatter(&[0, 10, 20], &mut own, Op::Sum)?;
    ///     assert_eq!(own, [30 * comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn reduce_scatter<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).reduce_scatter(input, output, op)
    }

    /// [`On::reduce_scatter_in_place`] on host memory.
    #[inline]
    pub fn reduce_scatter_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).reduce_scatter_in_place(data, op)
    }

    /// [`On::send`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     if comm.rank() == 0 {
    ///         comm.send(&[1.5f32, 2.5], 2)?;
    ///     } else if comm.rank() == 2 {
    ///         let mut message = [0f32; 2];
    ///         comm.receive(&mut message, 0)?;
    ///         assert_eq!(message, [1.5, 2.5]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn send<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
    ) -> Result<()> {
        self.on(&Host).send(input, to)
    }

    /// [`On::receive`] on host memory.
    #[inline]
    pub fn receive<'a, T: Element>(
        &'a self,
        output: &'a mut (impl Output<T, Host> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.on(&Host).receive(output, from)
    }

    /// [`On::all_to_all_v`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     // Each rank sends r elements to rank r.
    ///     let (sends, receives) = (tutti::packed([0, 1, 2]), tutti::packed([comm.rank(); 3]));
    ///     let mut received = vec![0; 3 * comm.rank()];
    ///     comm.all_to_all_v(&[comm.rank(); 3], &sends, &mut received, &receives)?;
    ///     if comm.rank() == 2 {
    ///         assert_eq!(received, [0, 0, 1, 1, 2, 2]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_to_all_v<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        sends: &[Range<usize>],
        output: &'a mut (impl Output<T, Host> + ?Sized),
        receives: &[Range<usize>],
    ) -> Result<()> {
        self.on(&Host).all_to_all_v(input, sends, output, receives)
    }

    /// [`On::all_to_all_counted`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     // Each rank sends r rows of one element to rank r, which learns that from the call.
    ///     let (mut rows, mut counts) = ([0; 6], [0; 3]);
    ///     comm.all_to_all_counted(&[comm.rank(); 3], &[0, 1, 2], &mut rows, &mut counts, 1)?;
    ///     if comm.rank() == 1 {
    ///         assert_eq!((&rows[..3], counts), (&[0, 1, 2][..], [1, 1, 1]));
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_to_all_counted<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        send_counts: &'a (impl Input<u64, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        receive_counts: &'a mut (impl Output<u64, Host> + ?Sized),
        width: usize,
    ) -> Result<()> {
        self.on(&Host).all_to_all_counted(input, send_counts, output, receive_counts, width)
    }

    /// [`On::all_gather_v`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let (own, mut all) = (vec![comm.rank(); comm.rank()], [0; 3]);
    ///     comm.all_gather_v(&own, &mut all, &tutti::packed([0, 1, 2]))?;
    ///     assert_eq!(all, [1, 2, 2]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn all_gather_v<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        shards: &[Range<usize>],
    ) -> Result<()> {
        self.on(&Host).all_gather_v(input, output, shards)
    }

    /// [`On::all_gather_v_in_place`] on host memory.
    #[inline]
    pub fn all_gather_v_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        shards: &[Range<usize>],
    ) -> Result<()> {
        self.on(&Host).all_gather_v_in_place(data, shards)
    }

    /// [`On::reduce_scatter_v`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut own = vec![0; comm.rank()];
    ///     comm.reduce_scatter_v(&[1, 2, 2], &mut own, &[0, 1, 2], Op::Sum)?;
    ///     assert_eq!(own, vec![3 * comm.rank(); comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn reduce_scatter_v<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        counts: &[usize],
        op: R,
    ) -> Result<()> {
        self.on(&Host).reduce_scatter_v(input, output, counts, op)
    }

    /// [`On::reduce_scatter_v_in_place`] on host memory.
    #[inline]
    pub fn reduce_scatter_v_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        counts: &[usize],
        op: R,
    ) -> Result<()> {
        self.on(&Host).reduce_scatter_v_in_place(data, counts, op)
    }

    /// [`On::scan`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut sum = [0];
    ///     comm.scan(&[10], &mut sum, Op::Sum)?;
    ///     assert_eq!(sum, [10 * (comm.rank() + 1)]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn scan<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).scan(input, output, op)
    }

    /// [`On::scan_in_place`] on host memory.
    #[inline]
    pub fn scan_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).scan_in_place(data, op)
    }

    /// [`On::exclusive_scan`] on host memory.
    ///
    /// ```
    /// # use tutti::Op;
    /// tutti::spawn(3, |comm| {
    ///     let mut offset = [0];
    ///     comm.exclusive_scan(&[10], &mut offset, Op::Sum)?;
    ///     assert_eq!(offset, [10 * comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn exclusive_scan<'a, T: Element, R: Reduction<'a, T, Host>>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<R::Out, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).exclusive_scan(input, output, op)
    }

    /// [`On::exclusive_scan_in_place`] on host memory.
    #[inline]
    pub fn exclusive_scan_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).exclusive_scan_in_place(data, op)
    }

    /// [`On::gather_v`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let (own, mut all) = (vec![comm.rank(); comm.rank()], [0; 3]);
    ///     comm.gather_v(&own, &mut all, &tutti::packed([0, 1, 2]), 0)?;
    ///     if comm.rank() == 0 {
    ///         assert_eq!(all, [1, 2, 2]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn gather_v<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
        shards: &[Range<usize>],
        root: usize,
    ) -> Result<()> {
        self.on(&Host).gather_v(input, output, shards, root)
    }

    /// [`On::scatter_v`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let mut own = vec![0; comm.rank()];
    ///     comm.scatter_v(&[1, 2, 2], &tutti::packed([0, 1, 2]), &mut own, 0)?;
    ///     assert_eq!(own, vec![comm.rank(); comm.rank()]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn scatter_v<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        shards: &[Range<usize>],
        output: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).scatter_v(input, shards, output, root)
    }

    /// [`On::send_synchronous`] on host memory.
    #[inline]
    pub fn send_synchronous<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
    ) -> Result<()> {
        self.on(&Host).send_synchronous(input, to)
    }

    /// [`On::send_tagged`] on host memory.
    #[inline]
    pub fn send_tagged<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<()> {
        self.on(&Host).send_tagged(input, to, tag)
    }

    /// [`On::send_synchronous_tagged`] on host memory.
    #[inline]
    pub fn send_synchronous_tagged<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
        tag: u32,
    ) -> Result<()> {
        self.on(&Host).send_synchronous_tagged(input, to, tag)
    }

    /// [`On::send_receive`] on host memory.
    ///
    /// ```
    /// tutti::spawn(3, |comm| {
    ///     let (next, previous) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
    ///     let mut theirs = [0];
    ///     comm.send_receive(&[comm.rank()], next, &mut theirs, previous)?;
    ///     assert_eq!(theirs, [previous]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    #[inline]
    pub fn send_receive<'a, T: Element, U: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        to: usize,
        output: &'a mut (impl Output<U, Host> + ?Sized),
        from: usize,
    ) -> Result<()> {
        self.on(&Host).send_receive(input, to, output, from)
    }
}
