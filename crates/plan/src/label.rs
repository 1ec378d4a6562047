//! Names for calls that are a step of something larger.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::Fingerprint;

/// What a call is part of. Only its hash travels, so messages show the text if their process has the same label.
#[derive(Clone, Debug)]
pub struct Label(Arc<(Fingerprint, String)>);

static LABELS: Mutex<Vec<Weak<(Fingerprint, String)>>> = Mutex::new(Vec::new());

impl Label {
    /// Makes one, which is too slow to do for each call.
    pub fn new(text: impl Into<String>) -> Self {
        let text = text.into();
        let label = Arc::new((Fingerprint::NONE.with_name(&text), text));
        let mut labels = LABELS.lock().unwrap_or_else(PoisonError::into_inner);
        labels.retain(|other| other.strong_count() > 0);
        labels.push(Arc::downgrade(&label));
        Self(label)
    }

    #[doc(hidden)]
    #[inline]
    pub fn fingerprint(&self) -> Fingerprint {
        self.0.0
    }

    /// The one that this process has for a fingerprint, or for the part of it that a signature keeps.
    pub(crate) fn of(fingerprint: Fingerprint) -> Option<Self> {
        if fingerprint == Fingerprint::NONE {
            return None;
        }
        let labels = LABELS.lock().unwrap_or_else(PoisonError::into_inner);
        labels.iter().filter_map(Weak::upgrade).find(|label| label.0.shown() == fingerprint.shown()).map(Self)
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.1)
    }
}
