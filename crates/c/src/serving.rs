//! The fused all-reduce and norm, and dispatch and combine. The structs are those of the header.

use std::ffi::{c_int, c_void};

use tutti::Memory;
use tutti_ffi::{Failure, Outcome, needed};
use tutti_serving::raw::{Buffer, Combine, Dispatch, MAX_PAYLOADS, Norm, Payload, Phase};
use tutti_serving::{AllReduceNorm, Experts, ExpertsConfig, Scaling};

use crate::submit::{Comm, Stream, dtype, queue};

type Pointer = *const c_void;

#[repr(C)]
struct NormArgs {
    tokens: usize,
    /// From `input` to `weight`.
    rows: [Pointer; 6],
    epsilon: f32,
    weight_offset: f32,
    quantized: Pointer,
    scales: Pointer,
    scaling: c_int,
}

#[repr(C)]
struct Config {
    /// From `experts` to `max_payload_bytes`.
    sizes: [usize; 7],
    dtype: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PayloadArgs(usize, Pointer, Pointer);

#[repr(C)]
struct DispatchArgs {
    tokens: usize,
    input: Pointer,
    ids: Pointer,
    quantizes: c_int,
    payloads: [PayloadArgs; MAX_PAYLOADS],
    /// From `rows` to `origins`.
    outputs: [Pointer; 5],
}

#[repr(C)]
struct CombineArgs {
    /// From `rows` to `origins`.
    sent: [Pointer; 3],
    tokens: usize,
    /// From `ids` to `output`.
    received: [Pointer; 3],
}

fn variant<T: Copy>(all: [T; 3], code: c_int, name: &str) -> Outcome<T> {
    let found = usize::try_from(code).ok().and_then(|code| all.get(code).copied());
    found.ok_or_else(|| Failure::argument(format_args!("`{name}` is {code}, which is no tutti_{name}")))
}

fn phase_of(code: c_int) -> Outcome<Phase> {
    variant([Phase::Both, Phase::Send, Phase::Receive], code, "phase")
}

/// Leaves null, unless `make` gives a handle.
fn create<T>(made: Option<&mut *mut T>, on_gpu: c_int, make: impl FnOnce(Memory) -> Outcome<T>) -> Outcome {
    let made = needed(made, "the place for the new handle")?;
    *made = std::ptr::null_mut();
    *made = Box::into_raw(Box::new(make(if on_gpu == 0 { Memory::Host } else { Memory::Gpu })?));
    Ok(())
}

fn destroy<T>(handle: Option<Box<T>>) {
    crate::error::report(|| {
        drop(handle);
        Ok(())
    });
}

c_functions! {
    fn tutti_norm_create(comm: Comm<'_>, width: usize, code: c_int, on_gpu: c_int, made: Option<&mut *mut AllReduceNorm>) {
        create(made, on_gpu, |memory| Ok(AllReduceNorm::new(needed(comm, "comm")?, width, dtype(code)?, memory)?))
    }

    fn tutti_all_reduce_norm(comm: Comm<'_>, norm: Option<&AllReduceNorm>, args: Option<&NormArgs>, stream: Stream) {
        let &NormArgs { tokens, rows, epsilon, weight_offset, quantized, scales, scaling } = needed(args, "args")?;
        let [input, output, residual, new_residual, bias, weight] = rows.map(Buffer::unchecked);
        let [quantized, scales] = [quantized, scales].map(Buffer::unchecked);
        let scaling = variant([Scaling::Static, Scaling::Row, Scaling::Group], scaling, "scaling")?;
        let call = Norm { tokens, input, output, residual, new_residual, bias, weight, epsilon, weight_offset, quantized, scales, scaling };
        Ok(needed(norm, "norm")?.submit(needed(comm, "comm")?, &call, queue(stream))?)
    }

    fn tutti_experts_create(comm: Comm<'_>, config: Option<&Config>, on_gpu: c_int, made: Option<&mut *mut Experts>) {
        create(made, on_gpu, |memory| {
            let &Config { sizes, dtype: code } = needed(config, "config")?;
            let [experts, top_k, width, max_tokens, max_rows, alignment, max_payload_bytes] = sizes;
            let mut config = ExpertsConfig::new(experts, top_k, width, dtype(code)?, max_tokens);
            config.max_rows = max_rows;
            config.alignment = alignment.max(1);
            if max_payload_bytes > 0 {
                config.max_payload_bytes = max_payload_bytes;
            }
            Ok(Experts::new(needed(comm, "comm")?, &config, memory)?)
        })
    }

    fn tutti_experts_dispatch(comm: Comm<'_>, experts: Option<&Experts>, args: Option<&DispatchArgs>, phase: c_int, stream: Stream) {
        let &DispatchArgs { tokens, input, ids, quantizes, payloads, outputs } = needed(args, "args")?;
        let ([input, ids], quantizes) = ([input, ids].map(Buffer::unchecked), quantizes != 0);
        let [rows, scales, counts, offsets, origins] = outputs.map(Buffer::unchecked);
        let payloads = payloads.map(|PayloadArgs(bytes, input, output)| {
            Payload { bytes, input: Buffer::unchecked(input), output: Buffer::unchecked(output) }
        });
        let call = Dispatch { tokens, input, ids, quantizes, payloads, rows, scales, counts, offsets, origins };
        Ok(needed(experts, "experts")?.dispatch(needed(comm, "comm")?, &call, phase_of(phase)?, queue(stream))?)
    }

    fn tutti_experts_combine(comm: Comm<'_>, experts: Option<&Experts>, args: Option<&CombineArgs>, phase: c_int, stream: Stream) {
        let &CombineArgs { sent, tokens, received } = needed(args, "args")?;
        let ([rows, offsets, origins], [ids, weights, output]) = (sent.map(Buffer::unchecked), received.map(Buffer::unchecked));
        let call = Combine { rows, offsets, origins, tokens, ids, weights, output };
        Ok(needed(experts, "experts")?.combine(needed(comm, "comm")?, &call, phase_of(phase)?, queue(stream))?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn tutti_norm_destroy(norm: Option<Box<AllReduceNorm>>) {
    destroy(norm);
}

#[unsafe(no_mangle)]
extern "C" fn tutti_experts_destroy(experts: Option<Box<Experts>>) {
    destroy(experts);
}

#[unsafe(no_mangle)]
extern "C" fn tutti_experts_max_rows(experts: Option<&Experts>) -> usize {
    experts.map_or(0, Experts::max_rows)
}
