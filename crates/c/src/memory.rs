//! GPU memory that peers in other processes may map.

use std::ffi::{c_int, c_void};

use tutti::raw::{Shareable, deregister_segment, register_segment};
use tutti_ffi::{Failure, natural, needed};

c_functions! {
    fn tutti_mem_alloc(device: c_int, bytes: usize, start: Option<&mut *mut c_void>) {
        let start = needed(start, "start")?;
        *start = Shareable::new(natural(device, "device")?, bytes)?.into_raw();
        Ok(())
    }

    fn tutti_mem_free(start: *mut c_void) {
        if !start.is_null() && Shareable::from_raw(start).is_none() {
            return Err(Failure::argument(format_args!("{start:?} is not from tutti_mem_alloc, or has been freed")));
        }
        Ok(())
    }

    fn tutti_segment_register(device: c_int, start: *mut c_void, bytes: usize) {
        Ok(register_segment(natural(device, "device")?, start, bytes)?)
    }

    fn tutti_segment_deregister(device: c_int, start: *mut c_void, bytes: usize) {
        Ok(deregister_segment(natural(device, "device")?, start, bytes)?)
    }
}
