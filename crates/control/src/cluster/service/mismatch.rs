//! Who called what, once two ranks have found that they disagree. Rank 0 hears every rank, and rules.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tutti_base::error::CallName;
use tutti_base::wait::Backoff;
use tutti_base::{Error, ErrorKind};
use tutti_plan::{Call, Signature, describe_calls};

use super::{ControlMessage, ControlService};
use crate::cluster::Net;

/// How long rank 0 waits for ranks that have not made the call yet.
const HEARING: Duration = Duration::from_millis(500);
/// How long a rank waits for rank 0, before it tells the little that it knows.
const APPEAL: Duration = Duration::from_millis(850);

/// A call's signature, and its root.
pub(crate) type Words = ([u64; 2], u64);
/// Whether a call is on the GPU, and its number.
type Number = (bool, u64);

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum MismatchMessage {
    /// Asks for a rank's call of this number.
    Summons(Number),
    Report(Number, Words),
}

#[derive(Default)]
pub(super) struct MismatchCollector {
    /// This rank's latest collective on the host, and on the GPU. None gets past one that is in dispute.
    latest: [(u64, Words); 2],
    summons: Option<Number>,
    /// On rank 0: the call's number, when the hearing began, and each rank's report.
    case: Option<(Number, Instant, BTreeMap<usize, Words>)>,
}

fn mismatch(name: CallName, reports: impl IntoIterator<Item = (usize, Words)>) -> Error {
    let call =
        |(words, root): Words| Signature(words).call().map(|call| Call { root: root as usize, ..call });
    let (ranks, message) = describe_calls(reports.into_iter().map(|(rank, words)| (rank, call(words))));
    Error::new(ErrorKind::Mismatch, message).blaming(ranks).in_call(name)
}

impl Net {
    pub fn begin_call(&self, name: CallName, call: Words) {
        self.service().collector.latest[usize::from(name.on_gpu)] = (name.number, call);
    }

    /// Fails the communicator, because `peer` has sent the header of another call than this rank's latest.
    #[cold]
    pub fn report_mismatch(&self, name: CallName, peer: usize, theirs: Words) -> Error {
        let (_, own) = self.service().collector.latest[usize::from(name.on_gpu)];
        let number = (name.on_gpu, name.number);
        self.with_service(|service| {
            service.tell(self, 0, &ControlMessage::Mismatch(MismatchMessage::Report(number, own)))
        });
        Backoff::without_polling().until(APPEAL, || self.control().has_failed());
        self.fail_in(mismatch(name, BTreeMap::from([(self.me, own), (peer, theirs)])), name)
    }
}

impl ControlService {
    pub(super) fn hear_mismatch_message(&mut self, net: &Net, peer: usize, message: MismatchMessage) {
        match message {
            MismatchMessage::Summons(number) => self.collector.summons = Some(number),
            MismatchMessage::Report(number, words) => {
                if self.collector.case.is_none() && !net.control().has_failed() {
                    self.collector.case = Some((number, Instant::now(), BTreeMap::new()));
                    (0..net.size()).for_each(|rank| {
                        self.tell(net, rank, &ControlMessage::Mismatch(MismatchMessage::Summons(number)))
                    });
                }
                let case = self.collector.case.iter_mut().filter(|((on_gpu, _), ..)| *on_gpu == number.0);
                case.for_each(|(_, _, reports)| _ = reports.insert(peer, words));
            }
        }
    }

    pub(super) fn collect_mismatches(&mut self, net: &Net) {
        for (on_gpu, (latest, words)) in [false, true].into_iter().zip(self.collector.latest) {
            if let Some(number) = self.collector.summons.take_if(|number| *number == (on_gpu, latest)) {
                self.tell(net, 0, &ControlMessage::Mismatch(MismatchMessage::Report(number, words)));
            }
        }
        let is_ripe = |(_, since, reports): &mut (_, Instant, BTreeMap<_, _>)| {
            let is_split = reports.values().any(|words| Some(words) != reports.values().next());
            is_split && (reports.len() == net.size() || since.elapsed() > HEARING)
        };
        if let Some(((on_gpu, number), _, reports)) = self.collector.case.take_if(is_ripe) {
            let name = CallName { on_gpu, number };
            net.control().fail_in(mismatch(name, reports), name);
        }
    }
}
