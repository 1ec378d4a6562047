//! Handles on logical data.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use tutti::DType;

use super::{Extent, Indices, Read, Reducer, Relaxed, Turn, Write};
use crate::plan::{Handle, Window};
use crate::region::{Region, elements};
use crate::run::Block;
use crate::{Element, Error, Result};

/// Logical data: one named value, which the context copies to wherever a task needs it. Clones are the same data.
///
/// When the last clone is dropped, it is written back if it came from host memory, and its memory is used again.
#[derive(Clone)]
pub struct Data<T> {
    pub(super) handle: Rc<Handle>,
    pub(super) shape: [usize; 3],
    /// Where it lies in the whole, if it is a tile.
    pub(super) tile: Option<Rc<Window>>,
    element: PhantomData<T>,
}

impl<T: Element> Data<T> {
    pub(super) fn new(handle: Rc<Handle>, shape: [usize; 3]) -> Self {
        // A task that writes is shown whatever the memory held before.
        const { assert!(!matches!(T::DTYPE, DType::Bool), "not all bits are a `bool`; use `u8`") };
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= Block::ALIGNMENT) };
        Self { handle, shape, tile: None, element: PhantomData }
    }

    /// Its name, in errors and pictures.
    pub fn name(&self) -> &str {
        &self.handle.name
    }

    /// Its extents, with 1 for the dimensions that it lacks.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The same data, seen in another shape with as many elements. A tile keeps its shape.
    pub fn reshaped(&self, shape: impl Extent) -> Result<Self> {
        let shape = shape.padded();
        let len = elements(self.shape);
        let why = || {
            let what =
                if self.tile.is_some() { "is a tile".to_owned() } else { format!("has {len} elements") };
            Error::refusal(format!("`{}` {what}, so its shape cannot be {shape:?}", self.name()))
        };
        (elements(shape) == len && self.tile.is_none())
            .then(|| Self { shape, ..self.clone() })
            .ok_or_else(why)
    }

    /// A box of it, as data whose indices start at 0. Tasks on tiles that do not overlap are independent, and only a tile is copied to them.
    ///
    /// Tiles and the whole can be used in any order. Where a tile lies in a larger copy, its rows are [apart](crate::View::strides).
    ///
    /// ```
    /// let mut grid = [0; 6];
    /// tutti_flow::Context::run(|flow| {
    ///     let column = flow.data("grid", &mut grid).reshaped([2, 3])?.tile([0..2, 1..2])?;
    ///     flow.task("mark", column.write()).parallel_for([2, 1], |[row, _], cell| *cell = 7 + row)
    /// })?;
    /// assert_eq!(grid, [0, 7, 0, 0, 8, 0]);
    /// # Ok::<(), tutti_flow::Error>(())
    /// ```
    pub fn tile<I: Indices>(&self, indices: I) -> Result<Self> {
        let region = indices.region();
        check_box::<I::Index>(self.name(), self.shape, &region).map(|()| self.part(region))
    }

    /// Cuts it into up to 16,384 tiles of a shape, in row-major order. Those at the far edges may be smaller.
    pub fn tiles<S: Extent>(&self, shape: S) -> Result<Vec<Self>> {
        // A tile's first use at a place searches among all.
        const MOST: usize = 1 << 14;
        check_box::<S>(self.name(), self.shape, &Region::of([0; 3]))?;
        let all = Some(shape.padded())
            .filter(|shape| !shape.contains(&0))
            .map(|shape| Region::of(self.shape).tiles(shape));
        let why = || {
            Error::refusal(format!(
                "`{}` cannot be cut into tiles of {:?}; there must be at most {MOST}",
                self.name(),
                shape.padded()
            ))
        };
        Ok(all.filter(|all| all.len() <= MOST).ok_or_else(why)?.map(|region| self.part(region)).collect())
    }

    fn part(&self, region: Region) -> Self {
        let (frame, origin) =
            self.tile.as_ref().map_or((self.shape, [0; 3]), |tile| (tile.frame, tile.origin));
        let region = region.shifted(origin);
        let tile = Some(Rc::new(Window { frame, origin: region.start, region, room: region }));
        Self { shape: region.extent(), tile, ..self.clone() }
    }

    /// The task sees the value, and may run beside other readers.
    pub fn read(&self) -> Read<T> {
        Read { data: self.clone(), halo: None }
    }

    /// The task gives every element a value. The old one is not copied to it, and what it finds there is unspecified.
    pub fn write(&self) -> Write<T> {
        Write { data: self.clone(), reads: false }
    }

    /// The task sees the value, and changes it.
    pub fn read_write(&self) -> Write<T> {
        Write { data: self.clone(), reads: true }
    }

    /// The task gets a part of its own, in this shape and set to the operator's identity, and waits for no other relaxed task.
    /// The value, if there is one, and then the parts are combined in the order of submission.
    pub fn relaxed(&self, operator: impl Into<Reducer<T>>) -> Relaxed<T> {
        Relaxed { data: self.clone(), reducer: operator.into(), keeps: true }
    }

    /// [`Self::relaxed`], but the earlier value is dropped.
    pub fn reduce(&self, operator: impl Into<Reducer<T>>) -> Relaxed<T> {
        Relaxed { keeps: false, ..self.relaxed(operator) }
    }
}

/// Refuses a box that is not within a shape, or that leaves out one of its dimensions.
pub(super) fn check_box<S: Extent>(name: &str, shape: [usize; 3], region: &Region) -> Result<()> {
    let why = match S::DIMENSIONS {
        given if shape[given..].iter().any(|extent| *extent != 1) => {
            format!("its indices cannot have only {given} of its dimensions")
        }
        _ if !Region::of(shape).contains(region) => format!("it does not have the indices {region}"),
        _ => return Ok(()),
    };
    Err(Error::refusal(format!("`{name}` has the shape {shape:?}, so {why}")))
}

/// Orders tasks as data would. It can be read before it is written, and a task's body gets `()` for it.
#[derive(Clone)]
pub struct Token(pub(super) Rc<Handle>);

impl Token {
    /// The task follows the last that wrote the token.
    pub fn read(&self) -> Turn {
        Turn { token: self.clone(), writes: false }
    }

    /// The task follows all that have used the token.
    pub fn write(&self) -> Turn {
        Turn { token: self.clone(), writes: true }
    }
}

impl<T> fmt::Debug for Data<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Data({:?}, {:?})", self.handle.name, self.shape)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Token({:?})", self.0.name)
    }
}
