//! Sends and receives of arrays.

use pyo3::prelude::*;
use tutti::raw::Call;
use tutti::{Source, Tag};

use crate::Any;
use crate::calls::Making;
use crate::error::bad_value;
use crate::request::Answer;

/// Sends or receives that are made together.
#[derive(Default)]
pub(crate) struct Transfers<'a, 'py> {
    /// Arrays with their peers. A receive without one takes any rank's message.
    pub(crate) ends: &'a [(Any<'py>, Option<i64>)],
    /// The arguments that those are.
    pub(crate) names: [&'static str; 2],
    /// A receive without one takes any.
    pub(crate) tag: Option<i64>,
    /// Whether a send is synchronous, or a receive takes a shorter message.
    pub(crate) is_special: bool,
}

pub(crate) fn tag_of(tag: i64) -> PyResult<u32> {
    tag.try_into().map_err(|_| bad_value("tag", format_args!("is {tag}, and must be 0 to {}", u32::MAX)))
}

impl<'py> Making<'_, 'py> {
    pub(crate) fn selector(
        &self,
        name: &str,
        source: Option<i64>,
        tag: Option<i64>,
    ) -> PyResult<(Source, Tag)> {
        let source = source.map(|source| self.rank(name, source)).transpose()?;
        Ok((source.map_or(Source::Any, Source::Rank), tag.map(tag_of).transpose()?.map_or(Tag::Any, Tag::Is)))
    }

    pub(crate) fn transfer(
        mut self,
        sends: Transfers<'_, 'py>,
        receives: Transfers<'_, 'py>,
    ) -> PyResult<Py<PyAny>> {
        let (mut calls, mut used) = (Vec::new(), Vec::new());
        for (data, to) in sends.ends {
            let data = self.loan.input(sends.names[0], data)?;
            used.push(data.bytes());
            let to =
                self.rank(sends.names[1], to.ok_or_else(|| bad_value(sends.names[1], "must name a rank"))?)?;
            let call = Call::send(data.pointer(), data.units(data.len()), data.element.dtype, to);
            let call = data.element.name_in(call.with_tag(tag_of(sends.tag.unwrap_or(0))?));
            calls.push(if sends.is_special { call.synchronous() } else { call });
        }
        for (data, from) in receives.ends {
            let data = self.loan.output(receives.names[0], data)?;
            let own = data.bytes();
            if used.iter().any(|other| other.start.max(own.start) < other.end.min(own.end)) {
                return Err(bad_value(data.name, "has an array that overlaps another of the call's"));
            }
            used.push(own);
            let (source, tag) = self.selector(receives.names[1], *from, receives.tag)?;
            let call =
                Call::receive_tagged(data.pointer(), data.units(data.len()), data.element.dtype, source, tag);
            let call = data.element.name_in(call.with_element_bytes(data.element.bytes));
            calls.push(if receives.is_special { call.or_shorter() } else { call });
        }
        let is_on_host = self.loan.first.is_some_and(|(_, gpu)| gpu.is_none());
        if is_on_host && receives.names[0] == "data" {
            self.answer = Answer::Status;
        }
        self.make_together(&calls)
    }
}
