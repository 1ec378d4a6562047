//! What this machine offers for GPU calls.

use super::compile::describe_compiler;
use super::cuda::{Device, driver, gpus};
use crate::survey::Finding;
use crate::{Error, ErrorKind};

pub(crate) fn survey() -> Vec<Finding> {
    let version = driver()
        .map(|driver| format!("for CUDA {}.{}", driver.version() / 1000, driver.version() % 1000 / 10));
    let [nvrtc, cache, shipped] = describe_compiler();
    let mut findings = vec![
        Finding::new("driver", version),
        Finding::new("NVRTC", nvrtc),
        Finding::new("kernel cache", cache),
        Finding::new("built-in kernels", shipped),
    ];
    let (gpus, mut devices) = (gpus().unwrap_or_default(), Vec::new());
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let describe = |device: &'static Device| {
            devices.push(device);
            format!("{}, sm_{}, {} multiprocessors", gpu.name, device.arch, device.multiprocessors)
        };
        findings.push(Finding::new(format!("GPU {ordinal}"), Device::get(ordinal).map(describe)));
    }
    let Some(first) = devices.first() else { return findings };

    let mut pairs = devices.iter().flat_map(|device| devices.iter().map(move |peer| (device, peer.ordinal)));
    let peer_access = match pairs.find(|(device, peer)| !device.can_reach(*peer)) {
        None if devices.len() == 1 => Ok("there is only one GPU".to_owned()),
        None => Ok("between all GPUs".to_owned()),
        Some((device, peer)) => Err(Error::new(
            ErrorKind::Unavailable,
            format!(
                "GPU {} cannot reach GPU {peer}, so their calls go through host memory; see `nvidia-smi topo -p2p r`",
                device.ordinal
            ),
        )),
    };
    let mps = if first.under_mps {
        "on, so processes that share a GPU run side by side"
    } else {
        "off, so processes that share a GPU take turns; `nvidia-cuda-mps-control -d` makes their calls far faster"
    };
    findings.extend([Finding::new("peer access", peer_access), Finding::new("MPS", Ok(mps.to_owned()))]);
    findings
}
