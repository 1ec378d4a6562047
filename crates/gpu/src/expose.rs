//! Whether peers can reach a call's buffers, and at which addresses.

use std::ops::Range;

use tutti_base::Result;
use tutti_base::op::RegistrationKey;
use tutti_hal::Stream;
use tutti_hal::pointer;

use crate::abi::{AliasCheck, Aliases, Launch};
use crate::compile::ALIAS_CHECKS;
use crate::ipc::Exposed;
use crate::launch::EnqueuedOp;

impl EnqueuedOp<'_> {
    /// What the headers of a call say about its buffers. All its ranks give about the same `bytes`.
    pub(crate) fn key(
        &mut self,
        input: &Range<usize>,
        output: &Range<usize>,
        bytes: u64,
    ) -> Result<RegistrationKey> {
        let shared = &self.op.rank.shared;
        self.exposed = Exposed::default();
        if (!shared.is_one_process || shared.has_multicast)
            && let Some(key) = self.state.windows.key(input, output)
        {
            return Ok(key);
        }
        let is_exposed = if shared.is_one_process {
            self.are_open([input, output])?
        } else {
            self.export(input, output, bytes)?
        };
        Ok(if is_exposed { RegistrationKey::POINTERS } else { RegistrationKey::default() })
    }

    /// Whether the other GPUs of this process can use the buffers.
    fn are_open(&self, buffers: [&Range<usize>; 2]) -> Result<bool> {
        let rank = self.op.rank;
        let audience = &rank.shared.audience;
        let buffers = buffers.into_iter().filter(|buffer| !buffer.is_empty() && !audience.is_empty());
        let mut ends = buffers.flat_map(|buffer| [buffer.start, buffer.end - 1]);
        ends.try_fold(true, |all, address| Ok(all && pointer::is_open_to(rank.device, address, audience)?))
    }

    /// Has the other processes map the buffers if it can, and returns whether they have.
    fn export(&mut self, input: &Range<usize>, output: &Range<usize>, bytes: u64) -> Result<bool> {
        let state = &mut *self.state;
        let Some(exports) = state.exports.as_mut().filter(|exports| exports.serves(bytes)) else {
            return Ok(false);
        };
        let mut are_mapped = !input.is_empty() || !output.is_empty();
        let mut exposed = Exposed::default();
        for (buffer, place) in [(input, &mut exposed.input), (output, &mut exposed.output)] {
            if buffer.is_empty() {
                continue;
            }
            let Some(export) = exports.of(buffer, self.capture.is_some()) else { return Ok(false) };
            are_mapped &= export.shifts().is_some();
            if let Some(capture) = self.capture {
                state.captures.keep(self.op.rank.device, capture, export.clone())?;
            }
            *place = Some(export);
        }
        if are_mapped {
            self.exposed = exposed;
        }
        Ok(are_mapped)
    }

    /// Those of the present collective, if it has any.
    #[inline]
    pub(crate) fn aliases(&self, launch: &Launch) -> Option<Aliases> {
        let (shared, request) = (&self.op.rank.shared, &self.op.request);
        if launch.key == 0 || shared.is_one_process && !shared.has_multicast {
            return None;
        }
        let mut aliases = Aliases::NONE;
        if launch.key == RegistrationKey::POINTERS.id {
            (0..shared.node_group.size())
                .for_each(|rank| aliases.peers[rank] = self.exposed.shifts_for(rank));
        } else if shared.has_multicast {
            let window = |buffer| self.state.windows.window(buffer);
            // As in the key, an unused buffer may stand for the other.
            let view = |buffer, other| {
                window(buffer).or_else(|| window(other)).map(|window| window.multicast_view())
            };
            let (input, output) = (&request.input, &request.output);
            aliases.multicast = [view(input, output), view(output, input)].map(Option::unwrap_or_default);
        }
        Some(aliases)
    }

    /// Launches the checks of the calls so far. Those calls must follow on the stream.
    #[inline]
    pub(crate) fn check_aliases(&mut self, stream: Stream) -> Result<()> {
        let rank = self.op.rank;
        for checks in std::mem::take(&mut self.alias_checks).chunks(ALIAS_CHECKS) {
            let list: [AliasCheck; ALIAS_CHECKS] =
                std::array::from_fn(|at| checks.get(at).copied().unwrap_or_default());
            let scratch = rank.shared.scratch.part(rank.rank);
            let arguments = [(&raw const scratch).cast(), list.as_ptr().cast()];
            // SAFETY: the bytes are lent to the calls that follow, and their graph keeps the aliases.
            unsafe {
                tutti_hal::launch(
                    rank.device,
                    rank.kernels.alias_check,
                    [checks.len() as u32, 1],
                    stream,
                    arguments,
                )
            }?;
        }
        Ok(())
    }
}

impl Aliases {
    pub(crate) fn multicasts(&self) -> bool {
        self.multicast.iter().all(|view| view.stride != 0)
    }
}
