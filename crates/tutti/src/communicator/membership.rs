//! Further communicators: over some of a communicator's ranks, or with new ranks too. `shrink.rs` has that of its survivors.

use bytemuck::{Pod, Zeroable};
use tutti_base::os::process::random;
use tutti_base::secret::Secret;
use tutti_base::settings::Settings;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::cluster::{AddressList, AddressTable, PeerAddress};
use tutti_control::node::ChildRank;
use tutti_control::rendezvous::{Rendezvous, check_size, went_away};
use tutti_plan::{MAX_RANKS, SetupStep};

use crate::{Communicator, Config, UniqueId};
use tutti_plan::MOST_RANKS;

/// What each rank tells the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Wish {
    joins: u64,
    colour: u64,
    key: i64,
    /// Random. Its part's secret follows from it, should this be that part's first rank.
    salt: [u8; 16],
    /// Across hosts, that of its new listeners.
    peer_address: PeerAddress,
}

/// These take from the communicator only the settings that they leave unset.
impl Config {
    /// [`Communicator::split`], with these settings.
    pub fn split(&self, comm: &Communicator, colour: Option<u64>, key: i64) -> Result<Option<Communicator>> {
        comm.split_as(self.0.over(comm.settings)?, colour, key)
    }

    /// [`Communicator::grow`], with these settings.
    pub fn grow(&self, comm: &Communicator, id: Option<&UniqueId>, size: usize) -> Result<Communicator> {
        comm.grow_as(self.0.over(comm.settings)?, id, size)
    }

    /// [`Communicator::shrink_without`], with these settings.
    pub fn shrink_without(&self, comm: &Communicator, ranks: &[usize]) -> Result<Communicator> {
        self.shrink_then(comm, ranks, &|| ())
    }

    /// The same, which runs `once_met` when all survivors have come, and before it uses the GPU.
    #[doc(hidden)]
    pub fn shrink_then(
        &self,
        comm: &Communicator,
        ranks: &[usize],
        once_met: &dyn Fn(),
    ) -> Result<Communicator> {
        comm.shrink_as(self.0.over(comm.settings)?, ranks, once_met)
    }
}

impl Communicator {
    /// Makes a communicator of the ranks that pass the same `colour`, ordered by `key` and then by their ranks
    /// here. A rank that passes `None` joins none.
    ///
    /// All ranks call this together, and it waits for them. The new communicator has this one's settings and GPU.
    /// From then on the two are independent: neither waits for the other's calls, or fails with it.
    ///
    /// ```
    /// tutti::spawn(4, |comm| {
    ///     let pair = comm.split(Some(comm.rank() as u64 / 2), 0)?.expect("this rank passed a colour");
    ///     assert_eq!((pair.rank(), pair.size()), (comm.rank() % 2, 2));
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn split(&self, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        self.split_as(self.settings, colour, key)
    }

    fn split_as(&self, settings: Settings, colour: Option<u64>, key: i64) -> Result<Option<Self>> {
        let listeners =
            self.check().and_then(|()| self.net().map(|net| net.bind_address.open(&settings)).transpose());
        let wish = |salt| {
            let peer_address = listeners
                .as_ref()
                .map_err(Clone::clone)?
                .as_ref()
                .map_or(PeerAddress::zeroed(), |listeners| listeners.peer_address);
            Ok(Wish { joins: colour.is_some().into(), colour: colour.unwrap_or(0), key, salt, peer_address })
        };
        let aborts = self.node_group().control.aborts(self.local_rank());
        let wishes = {
            let mut host = self.host()?;
            host.begin(SetupStep::Split)?;
            host.all_gather(random().and_then(wish))?
        };
        let mut members: Vec<_> = (0..self.size()).collect();
        members.retain(|rank| wishes[*rank].joins != 0 && Some(wishes[*rank].colour) == colour);
        members.sort_by_key(|rank| wishes[*rank].key);
        let Some(rank) = members.iter().position(|rank| *rank == self.rank()) else { return Ok(None) };

        let salt = wishes[members[0]].salt;
        let size = members.len();
        let id = UniqueId::derive(&self.secret().derive(&salt), "split");
        let peer_addresses = members.iter().map(|rank| wishes[*rank].peer_address).collect();
        let part = self.branch(settings, id, rank, size, members, |rendezvous| match listeners? {
            Some(listeners) => Self::enter(
                AddressTable::new(&self.secret(), AddressList { salt, peer_addresses }),
                listeners,
                rendezvous,
                false,
            ),
            None => Self::meet(rendezvous),
        })?;
        if let Some((device, capacity)) = self.gpu_and_capacity() {
            // A duplicate keeps the kernels, so that it can use the same operators.
            let capacity = if size == self.size() { capacity } else { 0 };
            let attached = self.guarding(&part, aborts, || part.attach_like(device, capacity));
            // Some ranks may have got past a death or a timeout, and must hear of it here.
            let spread =
                |error| if part.check().is_err() { self.node_group().control.fail(error, 0) } else { error };
            attached.map_err(|error| spread(error.in_parent(&part.parents)))?;
        }
        Ok(Some(part))
    }

    /// A communicator of the ranks on this host, unless those are all.
    pub(crate) fn split_off_node(&self) -> Result<Option<Self>> {
        self.net().map_or(Ok(None), |net| self.split(Some(net.topology.host_of(net.me) as u64), 0))
    }

    /// [`Self::split`] into one communicator of all ranks, in their order.
    ///
    /// ```
    /// tutti::spawn(2, |comm| {
    ///     let for_metrics = comm.duplicate()?;
    ///     assert_eq!(for_metrics.rank(), comm.rank());
    ///     for_metrics.barrier()?;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn duplicate(&self) -> Result<Self> {
        self.split(Some(0), 0)?.ok_or_else(|| Error::usage("this rank was left out of its own duplicate"))
    }

    /// Makes a communicator of `size` ranks: these, with their numbers, and new ones that [`join`](Self::join) by
    /// `id` with the numbers that follow. At least one rank here passes the id, and any other may pass `None`.
    ///
    /// All ranks call this together, and it waits for the new ones. If they do not come, this communicator still
    /// works. The new one has these settings and, like that of a new rank, no GPU until all attach one.
    pub fn grow(&self, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        self.grow_as(self.settings, id, size)
    }

    fn grow_as(&self, settings: Settings, id: Option<&UniqueId>, size: usize) -> Result<Self> {
        if size > MOST_RANKS {
            check_size(size, id)?;
        }
        if size < self.size() {
            return Err(Error::argument(format!(
                "a communicator of {} ranks cannot grow to {size}",
                self.size()
            )));
        }
        let (mut ids, pad) = {
            let mut host = self.host()?;
            host.begin_with(SetupStep::Grow, format_args!("to {size} ranks"))?;
            // The id's secret must not be seen on the network.
            let pad = self.secret().derive(&host.calls().to_le_bytes());
            (host.all_gather(Ok(id.map_or([0; 128], |id| id.masked(&pad).to_bytes())))?, pad)
        };
        ids.retain(|id| *id != [0; 128]);
        ids.dedup();
        let [id] = ids[..] else {
            return Err(Error::argument(format!(
                "grow needs one unique id, but the ranks passed {}",
                ids.len()
            )));
        };
        let id = UniqueId::from_bytes(id)?.masked(&pad);
        check_size(size, Some(&id))?;
        if self.net().is_some() && id.address().is_none() {
            return Err(Error::argument(
                "grow: these ranks are on several hosts; make the id with `UniqueId::new` or `UniqueId::at`",
            ));
        }
        self.branch(settings, id, self.rank(), size, (0..self.size()).collect(), Self::meet)
    }

    /// The rank that one of these had in the communicator that this was split, shrunk or grown from, if any.
    pub fn parent_rank(&self, rank: usize) -> Option<usize> {
        self.parents.get(rank).copied()
    }

    /// Runs `work`, in which an abort of this rank is one of its rank in `new`.
    pub(super) fn guarding<T>(&self, new: &Self, aborts: u32, work: impl FnOnce() -> T) -> T {
        let child = ChildRank {
            control: new.node_group().control.clone(),
            rank: new.local_rank(),
            parent: self.local_rank(),
        };
        self.node_group().control.guarding(child, aborts, work)
    }

    /// For the rendezvous of these `members`.
    pub(super) fn check_none_is_lost(&self, members: &[usize]) -> Result<()> {
        let control = &self.node_group().control;
        control.look_for_deaths();
        let is_gone =
            |rank: &usize| self.net().map_or_else(|| control.is_gone(*rank), |net| net.is_gone(*rank));
        // Watching every member of a large communicator would take a connection to each.
        members.iter().take(MAX_RANKS).position(is_gone).map_or(Ok(()), |lost| Err(went_away(lost)))
    }

    /// Meets as `rank` of a new communicator, whose first ranks are these `members`.
    fn branch(
        &self,
        settings: Settings,
        id: UniqueId,
        rank: usize,
        size: usize,
        members: Vec<usize>,
        meet: impl FnOnce(&Rendezvous<'_>) -> Result<Self>,
    ) -> Result<Self> {
        let control = &self.node_group().control;
        let has_newcomers = size > members.len();
        let watch = || self.check_none_is_lost(&members).and_then(|()| control.check());
        match meet(&Rendezvous {
            id,
            rank,
            size,
            settings: Ok(settings),
            watch: &watch,
            has_newcomers,
            is_launchers: false,
            offers_ucx: tutti_net::offers_ucx,
        }) {
            Ok(comm) => Ok(comm.made_from(self, members)),
            Err(error) => {
                // Only what is the new ranks' fault, or could be, leaves this communicator working.
                let is_ours = !has_newcomers
                    || error.kind() == ErrorKind::Died
                        && error.ranks().iter().all(|rank| *rank < members.len());
                control.check()?;
                let error = match error.kind() {
                    // The rendezvous's root has not even said who it is.
                    ErrorKind::Timeout if error.ranks().is_empty() => error.blaming(
                        (0..self.node_group().size())
                            .filter(|rank| control.statuses()[*rank].has_stopped())
                            .map(|rank| control.name(rank)),
                    ),
                    _ => error.on_rank(rank).in_parent(&members),
                };
                Err(if is_ours { control.fail(error, 0) } else { error.with_fatal(false) })
            }
        }
    }

    /// What all its ranks know, and nobody else.
    pub(crate) fn secret(&self) -> Secret {
        self.net().map_or(Secret(bytemuck::cast(self.node_group().member_list.name)), |net| *net.secret())
    }
}
