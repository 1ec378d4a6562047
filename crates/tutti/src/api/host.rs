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
    #[inline]
    pub fn broadcast_in_place<'a, T: Element>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.on(&Host).broadcast_in_place(data, root)
    }

    /// [`On::all_gather`] on host memory.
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
    #[inline]
    pub fn all_to_all<'a, T: Element>(
        &'a self,
        input: &'a (impl Input<T, Host> + ?Sized),
        output: &'a mut (impl Output<T, Host> + ?Sized),
    ) -> Result<()> {
        self.on(&Host).all_to_all(input, output)
    }

    /// [`On::all_reduce`] on host memory.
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
    #[inline]
    pub fn all_reduce_in_place<'a, T: Element, R: Reduction<'a, T, Host, Out = T>>(
        &'a self,
        data: &'a mut (impl Output<T, Host> + ?Sized),
        op: R,
    ) -> Result<()> {
        self.on(&Host).all_reduce_in_place(data, op)
    }

    /// [`On::reduce`] on host memory.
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
