//! Further communicators over some or all of a communicator's ranks.

use bytemuck::{Pod, Zeroable};
use tutti_plan::Collective;

use crate::{Communicator, Result, UniqueId, rendezvous};

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Wish {
    joins: u64,
    colour: u64,
    key: i64,
    /// The id that its part takes, should it be that part's first rank.
    id: [u8; 128],
}

impl Communicator {
    /// Makes a communicator of the ranks that pass the same `colour`, ordered by `key` and then by their ranks
    /// here. A rank that passes `None` joins none.
    ///
    /// All ranks call this together, and it waits for them. The new communicator has this one's settings and GPU.
    /// From then on the two are independent: neither waits for the other's calls, or fails with it.
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let wish = |id: UniqueId| Wish {
            joins: colour.is_some().into(),
            colour: colour.unwrap_or(0),
            key,
            id: id.to_bytes(),
        };
        let wishes = {
            let mut host = self.host()?;
            host.open(Collective::Split, 0)?;
            host.exchange(UniqueId::new().map(wish))?
        };
        let mut members: Vec<_> = (0..self.size()).collect();
        members.retain(|rank| wishes[*rank].joins != 0 && Some(wishes[*rank].colour) == colour);
        members.sort_by_key(|rank| wishes[*rank].key);
        let Some(rank) = members.iter().position(|rank| *rank == self.rank()) else { return Ok(None) };

        let id = UniqueId::from_bytes(wishes[members[0]].id)?;
        let part =
            Self::new(rendezvous::meet(&id, rank, members.len(), &Ok(self.settings))?, rank, self.settings)?;
        self.device().map(|device| part.attach(device)).transpose()?;
        Ok(Some(part))
    }

    /// [`Self::split`] into one communicator of all ranks, in their order.
    pub fn duplicate(&self) -> Result<Self> {
        self.split(Some(0), 0)?
            .ok_or_else(|| crate::Error::usage("this rank was left out of its own duplicate"))
    }
}
