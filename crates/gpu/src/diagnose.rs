//! What this machine offers for GPU calls.

use tutti_base::diagnostic::Diagnostic;
use tutti_base::{Error, ErrorKind, Result};
use tutti_hal::{Device, Vendor, driver, gpus};

use crate::compile::describe_compiler;
use crate::interconnect::Interconnect;

pub fn diagnose() -> Vec<Diagnostic> {
    let version = driver().map(|driver| format!("for {}", driver.describe()));
    let is_amd = driver().is_ok_and(|driver| driver.vendor == Vendor::Amd);
    let [nvrtc, cache, shipped] = describe_compiler();
    let mut diagnostics = vec![
        Diagnostic::new("driver", version),
        Diagnostic::new(if is_amd { "hipRTC" } else { "NVRTC" }, nvrtc),
        Diagnostic::new("kernel cache", cache),
        Diagnostic::new("built-in kernels", shipped),
    ];
    let gpus = gpus().unwrap_or_default();
    let mut devices = Vec::new();
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let describe = |device: &'static Device| {
            devices.push(device);
            format!("{}, {}, {} multiprocessors", gpu.name, device.arch, device.multiprocessors)
        };
        diagnostics.push(Diagnostic::new(
            format!("GPU {ordinal}"),
            Device::get(ordinal)
                .and_then(|device| device.check_is_supported().map(|()| device))
                .map(describe),
        ));
    }
    let Some(first) = devices.first() else { return diagnostics };

    let describe = |device: &Device| {
        let peers = devices.iter().filter(|peer| peer.ordinal != device.ordinal);
        let links = peers
            .map(|peer| Ok((peer.ordinal, Interconnect::between(device, &peer.uuid)?)))
            .collect::<Result<Vec<_>>>()?;
        let row =
            Vec::from_iter(links.iter().map(|(peer, link)| format!("to GPU {peer}: {link}"))).join("; ");
        match links.iter().all(|(_, link)| link.distance.is_some()) {
            true => Ok(row),
            false => Err(Error::new(
                ErrorKind::Unavailable,
                format!("{row}; without it, calls go through host memory"),
            )),
        }
    };
    match devices.len() {
        1 => diagnostics.push(Diagnostic::new("peer access", Ok("there is only one GPU".to_owned()))),
        _ => diagnostics.extend(
            devices
                .iter()
                .map(|device| Diagnostic::new(format!("links of GPU {}", device.ordinal), describe(device))),
        ),
    }
    if is_amd {
        let remark = "experimental, and never run on hardware by its authors; `tutti check` verifies it here";
        diagnostics.push(Diagnostic::new("AMD back end", Ok(remark.to_owned())));
        return diagnostics;
    }
    let mps = if first.under_mps {
        "on, so processes that share a GPU run side by side"
    } else {
        "off, so processes that share a GPU take turns; `nvidia-cuda-mps-control -d` makes their calls far faster"
    };
    diagnostics.push(Diagnostic::new("MPS", Ok(mps.to_owned())));
    diagnostics
}

/// What lies between two GPUs, such as "NVLink".
pub fn describe_link(from: usize, to: usize) -> Result<String> {
    Ok(Interconnect::between(Device::get(from)?, &Device::get(to)?.uuid)?.to_string())
}
