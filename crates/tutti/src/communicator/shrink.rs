//! A communicator of the survivors: they agree on who is left, and meet again.

use std::sync::Arc;
use std::time::Duration;

use tutti_base::log::{self, log};
use tutti_base::settings::Settings;
use tutti_base::{Error, ErrorKind, Result};
use tutti_control::cluster::{Agreement, Net};
use tutti_control::node::JoinRequest;
use tutti_control::rendezvous::{Rendezvous, aborted_set_up, went_away};

use crate::{Communicator, UniqueId};

/// How long a shrink waits again, once it has waited a whole timeout.
const SECOND_TIMEOUT: Duration = Duration::from_secs(2);

/// What one rank's call has asked for.
struct Shrink<'a> {
    settings: Settings,
    unwanted: &'a [usize],
    /// The rank's count of them when the call began.
    aborts: u32,
    has_gpu: bool,
}

/// One agreement on the members, and how their rendezvous went.
struct Attempt {
    members: Vec<usize>,
    have_gpus: bool,
    joined: Result<Communicator>,
}

impl Communicator {
    /// Makes a communicator of the ranks that are left, in their order. It is meant for one that has failed, but
    /// works on any, and leaves it as it is. The new one has this one's settings and GPU.
    ///
    /// Every rank that lives calls this, and all get the same members, whoever dies meanwhile. It does not wait for
    /// ranks that have died or left, nor for those that a timeout has named. Other ranks have the timeout to come,
    /// and one that comes too late gets [`ErrorKind::LeftOut`]. [`Self::abort`] ends this rank's wait.
    ///
    /// So that a job never falls into two, those that come must be a majority, or else half with the lowest rank among
    /// them. Ranks that have ended, or are stopped on a survivor's host, are not counted. A minority gets [`ErrorKind::NoQuorum`].
    ///
    /// ```
    /// # use tutti::{Communicator, Op};
    /// let [first, lost] = Communicator::local(2)?.try_into().unwrap();
    /// drop(lost);
    /// assert_eq!(first.all_reduce_in_place(&mut [1], Op::Sum).unwrap_err().ranks(), [1]);
    /// let comm = first.shrink()?;
    /// assert_eq!((comm.size(), comm.parent_rank(0)), (1, Some(0)));
    /// # Ok::<(), tutti::Error>(())
    /// ```
    pub fn shrink(&self) -> Result<Self> {
        self.shrink_without(&[])
    }

    /// [`Self::shrink`], which also leaves out these ranks. They need not call, and do not count against a majority.
    pub fn shrink_without(&self, ranks: &[usize]) -> Result<Self> {
        self.shrink_as(self.settings, ranks, &|| ())
    }

    pub(super) fn shrink_as(&self, settings: Settings, ranks: &[usize], once_met: &dyn Fn()) -> Result<Self> {
        if let Some(rank) = ranks.iter().find(|rank| **rank >= self.size()) {
            return Err(Error::argument(format!(
                "shrink: rank {rank} is not one of the {} ranks",
                self.size()
            )));
        }
        if self.health().is_inherited() {
            self.check()?;
        }
        let _range = log::range(&"shrink");
        self.shrink_onto(
            settings,
            self.gpu_and_capacity(),
            ranks,
            self.node_group().control.aborts(self.local_rank()),
            once_met,
        )
    }

    /// The kernels stay those of the larger communicator, since loading others could take seconds.
    fn shrink_onto(
        &self,
        settings: Settings,
        gpu: Option<(usize, usize)>,
        unwanted: &[usize],
        aborts: u32,
        once_met: &dyn Fn(),
    ) -> Result<Self> {
        let mut lost = self.shrinking();
        lost.clone().map_or(Ok(()), Err)?;
        let (shrunk, have_gpus) =
            self.gather_survivors(&Shrink { settings, unwanted, aborts, has_gpu: gpu.is_some() })?;
        once_met();
        log!(INFO, "rank {} is now rank {} of {}", self.rank(), shrunk.rank(), shrunk.size());
        let (Some((device, capacity)), true) = (gpu, have_gpus) else { return Ok(shrunk) };
        match self.guarding(&shrunk, aborts, || shrunk.attach_like(device, capacity)) {
            Ok(()) => return Ok(shrunk),
            Err(error) if shrunk.check().is_ok() => return Err(error.in_parent(&shrunk.parents)),
            Err(_) => {}
        }
        // Ranks whose attach still succeeded will find this failure in their next call, and shrink that one too.
        let next = self.guarding(&shrunk, aborts, || shrunk.shrink_onto(settings, gpu, &[], 0, &|| ()));
        let next = next.map_err(|error| lost.insert(error.in_parent(&shrunk.parents)).clone())?;
        let parents = next.parents.iter().map(|rank| shrunk.parents[*rank]).collect();
        Ok(next.made_from(self, parents))
    }

    /// Agrees on the members and meets them, again and again until none is lost in between.
    fn gather_survivors(&self, shrink: &Shrink<'_>) -> Result<(Self, bool)> {
        let control = &*self.node_group().control;
        let mut timeout = self.settings.timeout;
        // In shared memory, a rank must be seen to ask from one attempt to the next.
        let mut join_request = None;
        loop {
            let attempt = match &self.parts.net {
                Some(net) => self.attempt_across_hosts(shrink, net, timeout)?,
                None => {
                    let ask = || {
                        JoinRequest::new(control, self.rank(), shrink.aborts, shrink.unwanted, shrink.has_gpu)
                    };
                    self.attempt_on_node(shrink, join_request.get_or_insert_with(ask), timeout)?
                }
            };
            match attempt.joined {
                Ok(shrunk) => return Ok((shrunk.made_from(self, attempt.members), attempt.have_gpus)),
                Err(error) if error.kind() == ErrorKind::Timeout => timeout = timeout.min(SECOND_TIMEOUT),
                Err(error) if matches!(error.kind(), ErrorKind::Died | ErrorKind::Aborted) => {
                    control.check_shrink_goes_on(self.local_rank(), shrink.aborts)?;
                }
                Err(error) => return Err(error.in_parent(&attempt.members)),
            }
        }
    }

    fn attempt_on_node(
        &self,
        shrink: &Shrink<'_>,
        join_request: &JoinRequest<'_>,
        timeout: Duration,
    ) -> Result<Attempt> {
        let control = &self.node_group().control;
        let decision = join_request.attend(timeout)?;
        let watch = || {
            control.look_for_deaths();
            match decision.members.iter().position(|rank| !join_request.is_asking(*rank, decision.epoch)) {
                Some(lost) => Err(went_away(lost)),
                None => control.check_shrink_goes_on(self.rank(), shrink.aborts),
            }
        };
        let id = UniqueId::derive(&self.secret(), &format!("shrink {}", decision.epoch));
        let joined = Self::meet(&self.rendezvous_of(&decision.members, id, shrink, &watch));
        Ok(Attempt { members: decision.members, have_gpus: decision.have_gpus, joined })
    }

    fn attempt_across_hosts(
        &self,
        shrink: &Shrink<'_>,
        net: &Arc<Net>,
        timeout: Duration,
    ) -> Result<Attempt> {
        let mut listeners = net.bind_address.open(&shrink.settings)?;
        listeners.peer_address.has_gpu = shrink.has_gpu.into();
        let Agreement { members, address_table, rivals } =
            net.agree_on_survivors(listeners.peer_address, shrink.unwanted, timeout, shrink.aborts)?;
        let watch = || {
            if net.control().aborts(self.local_rank()) != shrink.aborts {
                return Err(aborted_set_up(members.partition_point(|rank| *rank < self.rank())));
            }
            self.check_none_is_lost(&members)
        };
        let have_gpus = address_table.peer_addresses.iter().all(|address| address.has_gpu != 0);
        let joined = Self::enter(
            address_table,
            listeners,
            &self.rendezvous_of(&members, UniqueId::local()?, shrink, &watch),
            true,
        );
        let joined = joined.map(|shrunk| {
            let service = net.hand_over(shrunk.net(), &members, rivals);
            shrunk.keeping(service)
        });
        Ok(Attempt { members, have_gpus, joined })
    }

    fn rendezvous_of<'a>(
        &self,
        members: &[usize],
        id: UniqueId,
        shrink: &Shrink<'_>,
        watch: &'a dyn Fn() -> Result<()>,
    ) -> Rendezvous<'a> {
        Rendezvous {
            id,
            rank: members.partition_point(|rank| *rank < self.rank()),
            size: members.len(),
            settings: Ok(shrink.settings),
            watch,
            has_newcomers: false,
            is_launchers: false,
            offers_ucx: tutti_net::offers_ucx,
        }
    }
}
