//! What Tutti does not offer. These read no argument, and so declare none.

use std::ffi::c_int;

use crate::abi::{self, Encryption};
use crate::environment::start_logging;
use crate::exports;
use tutti_ffi::Failure;

fn absent(what: &str) -> Failure {
    Failure::usage(format_args!("{what} is not offered by this library"))
}

macro_rules! absent {
    ($($what:literal: $($name:ident)*;)*) => {
        exports! {$($(fn $name() { Err(absent($what)) })*)*}
    };
}

absent! {
    "NCCL's device API":
        ncclDevCommCreate ncclDevCommDestroy
        ncclGetPeerDevicePointer ncclGetLsaDevicePointer ncclGetMultimemDevicePointer ncclGetLsaMultimemDevicePointer
        ncclGetPeerDeviceLeInfo ncclGetCftDeviceLeInfo ncclGetMultimemDeviceLeInfo
        ncclLsaBarrierCreateRequirement ncclGinBarrierCreateRequirement ncclGinInboxA2ACreateRequirement
        ncclGinOutboxCreateRequirement ncclLLA2ACreateRequirement;
    "MSCCL": mscclLoadAlgo mscclRunAlgo mscclUnloadAlgo;
    "one-sided communication": ncclPutSignal ncclSignal ncclWaitSignal;
    "NCCL's table of parameters":
        ncclParamBind ncclParamGet ncclParamGetStr ncclParamGetParameter ncclParamGetAllParameterKeys
        ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
        ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64;
}

exports! {
    fn ncclSetEncryption(config: *const Encryption) {
        // SAFETY: NCCL asks the program for a null `config`, or one that its initialiser has set up.
        let mode = unsafe { abi::versioned(config, Encryption::default()) }?.mode;
        if mode == 0 { Ok(()) } else { Err(absent("encryption")) }
    }
}

// These have no way to fail, so they only leave a message.
exports! {
    fn ncclParamDumpAll() -> () { crate::status::publish(absent("NCCL's table of parameters"), "ncclParamDumpAll"); }
    fn ncclLLA2ACalcSlots() -> c_int {
        crate::status::publish(absent("NCCL's device API"), "ncclLLA2ACalcSlots");
        -1
    }
    fn ncclResetDebugInit() -> () { start_logging() }
    fn ncclResetDebugInitInternal() -> () { start_logging() }
}
