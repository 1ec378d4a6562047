//! Collectives as tasks.

use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use tutti::{Communicator, Group, Input, On, Output, Queue, raw};

use super::{Accesses, Context, Data, Task, View, ViewMut};
use crate::{Element, Error, Op, Place, Result};

/// The queue of a collective task: a thread of its own on the host, or a stream of its own on a GPU.
#[derive(Debug)]
pub struct Anywhere(Place, raw::Queue);

// SAFETY: only a running task has one, and its stream is the context's.
unsafe impl Queue for Anywhere {
    fn raw(&self) -> raw::Queue {
        self.1
    }

    fn device(&self) -> Option<usize> {
        if let Place::Gpu(gpu) = self.0 { Some(gpu) } else { None }
    }
}

macro_rules! inputs {
    ($($view:ident),*) => {$(
        // SAFETY: the context lends the memory until what the task has enqueued is done, and gives a collective its elements end to end.
        unsafe impl<T: Element> Input<T, Anywhere> for $view<'_, T, Anywhere> {
            fn lend<'a>(&'a self, _: &'a Anywhere) -> (*const [T], impl Sized + 'a) {
                (slice_from_raw_parts(self.as_ptr(), self.size()), ())
            }
        }
    )*};
}
inputs!(View, ViewMut);

// SAFETY: the context gives the memory to this task alone until the task's work is done.
unsafe impl<T: Element> Output<T, Anywhere> for ViewMut<'_, T, Anywhere> {
    fn lend_mut<'a>(&'a mut self, _: &'a Anywhere) -> (*mut [T], impl Sized + 'a) {
        (slice_from_raw_parts_mut(self.as_mut_ptr(), self.size()), ())
    }
}

/// What the body of a [collective task](Task::collective) makes its calls through.
#[derive(Debug)]
pub struct Peers<'env> {
    comm: &'env Communicator,
    queue: Anywhere,
}

impl Peers<'_> {
    /// Any of the communicator's calls, on the task's views.
    pub fn call(&self) -> On<'_, '_, Anywhere> {
        // SAFETY: only a task's views are buffers for this queue, and a recording keeps and orders those.
        unsafe { self.comm.on(&self.queue).capturable() }
    }

    /// The same within a group, as a send and a receive that wait for each other must be.
    pub fn call_in<'group, 'a>(&'a self, group: &'group mut Group<'a>) -> On<'group, 'a, Anywhere> {
        // SAFETY: a recording keeps the task's memory for as long as it can be replayed.
        unsafe { group.on(self.comm, &self.queue).capturable() }
    }
}

impl<'env, A: Accesses> Task<'_, 'env, A> {
    /// Has `body` make a communicator's calls, beside the context's other work. On a GPU, the rank must be attached to it.
    ///
    /// A context's collective tasks run in the order of submission, which must be the same on all ranks. Until they are done,
    /// nothing else may call the communicator. One that fails or is stopped aborts it, so that no peer waits.
    pub fn collective(
        self,
        comm: &'env Communicator,
        place: Place,
        mut body: impl FnMut(&Peers<'env>, A::Views<'_, Anywhere>) -> tutti::Result<()> + Send + 'env,
    ) -> Result<()> {
        if let Place::Gpu(gpu) = place
            && comm.device() != Some(gpu)
        {
            let why =
                format!("rank {} is not attached to {place}; call `attach` on all ranks first", comm.rank());
            return Err(Error::refusal(why).in_task(&self.name));
        }
        self.submit(Some(place), Some(comm), move |slots, stream| {
            let queue =
                if place == Place::Host { raw::Queue::Host } else { raw::Queue::Stream(stream.raw()) };
            // SAFETY: the task is running, on this queue.
            Ok(body(&Peers { comm, queue: Anywhere(place, queue) }, unsafe { A::views(slots) })?)
        })
    }
}

impl<'env> Context<'env> {
    /// Submits the [collective task](Task::collective) that combines all ranks' values of some data.
    pub fn all_reduce<T: Element>(
        &self,
        comm: &'env Communicator,
        place: Place,
        data: &Data<T>,
        op: Op,
    ) -> Result<()> {
        self.task(format!("all-reduce {}", data.name()), data.read_write()).collective(
            comm,
            place,
            move |peers, mut view| peers.call().all_reduce_in_place(&mut view, op),
        )
    }
}
