//! Which receive takes which message: the oldest that fits, as in MPI.

use std::collections::VecDeque;

use crate::Signature;

/// All that is known of a message without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// Its sender.
    pub source: usize,
    /// What its sender has marked it with.
    pub tag: u32,
    /// Its bytes and their type.
    pub signature: Signature,
    /// Its place among all that its sender has sent to its receiver, from 1.
    pub number: u64,
}

impl Envelope {
    /// The size of its data.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.signature.0[0]
    }
}

/// The messages that a receive takes. `None` stands for any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    /// Their sender.
    pub source: Option<usize>,
    /// Their tag.
    pub tag: Option<u32>,
}

impl Selector {
    #[inline]
    fn takes(&self, envelope: &Envelope) -> bool {
        self.source.is_none_or(|source| source == envelope.source)
            && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}

/// One rank's receives `R` and messages `M` that have not been matched, oldest first. No receive takes any of the messages.
pub struct Matcher<R, M> {
    /// MPI's posted queue.
    pub receives: VecDeque<(Selector, R)>,
    /// MPI's unexpected queue.
    pub messages: VecDeque<(Envelope, M)>,
}

impl<R, M> Default for Matcher<R, M> {
    fn default() -> Self {
        Self { receives: VecDeque::new(), messages: VecDeque::new() }
    }
}

impl<R, M> Matcher<R, M> {
    /// The message that a receive would take.
    pub fn probe(&self, selector: Selector) -> Option<Envelope> {
        self.messages.iter().map(|(envelope, _)| *envelope).find(|envelope| selector.takes(envelope))
    }

    /// Whether some receive would take a message.
    pub fn expects(&self, envelope: &Envelope) -> bool {
        self.receives.iter().any(|(selector, _)| selector.takes(envelope))
    }

    /// Removes the message that a new receive takes. If there is none, that joins the `receives`.
    #[inline]
    pub fn take_message(&mut self, selector: Selector) -> Option<(Envelope, M)> {
        self.messages.remove(self.messages.iter().position(|(envelope, _)| selector.takes(envelope))?)
    }

    /// Removes the receive that takes a new message. If there is none, that joins the `messages`.
    #[inline]
    pub fn take_receive(&mut self, envelope: &Envelope) -> Option<R> {
        let at = self.receives.iter().position(|(selector, _)| selector.takes(envelope))?;
        self.receives.remove(at).map(|(_, receive)| receive)
    }
}
