//! Which RDMA card is nearest to a GPU, by the tree of devices that Linux shows.

use std::fs;
use std::path::{Path, PathBuf};

use tutti_base::op::PciAddress;

/// An active port of a card that shares the most bridges with the GPU, as UCX names it. Ranks take equally near ones in turn.
pub(crate) fn nearest_card(
    sys: &Path,
    [domain, bus, number]: PciAddress,
    local_rank: usize,
) -> Option<String> {
    let gpu =
        fs::canonicalize(sys.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{number:02x}.0"))).ok()?;
    let numa_node = |device: &Path| fs::read(device.join("numa_node")).ok();
    let mut ports = Vec::new();
    for card in entries(&sys.join("class/infiniband")) {
        let Ok(device) = fs::canonicalize(card.join("device")) else { continue };
        let shared =
            device.components().zip(gpu.components()).take_while(|(one, other)| one == other).count();
        let nearness = (shared, numa_node(&device) == numa_node(&gpu));
        let is_active = |port: &PathBuf| {
            fs::read_to_string(port.join("state")).is_ok_and(|state| state.trim().ends_with(" ACTIVE"))
        };
        for port in entries(&card.join("ports")).into_iter().filter(is_active) {
            ports
                .push((nearness, format!("{}:{}", card.file_name()?.display(), port.file_name()?.display())));
        }
    }
    let nearest = ports.iter().map(|(nearness, _)| *nearness).max()?;
    ports.retain(|(nearness, _)| *nearness == nearest);
    Some(ports.swap_remove(local_rank % ports.len()).1)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(tutti_base::os::files::entries(folder));
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_gpu_gets_a_working_card_under_its_switch_or_else_on_its_numa_node() {
        let sys = std::env::temp_dir().join(format!("tutti-cards-test-{}", std::process::id()));
        let device = |path: &str, numa_node: &str, link: PathBuf| {
            let folder = sys.join("devices").join(path);
            [&folder, link.parent().unwrap()].map(fs::create_dir_all).into_iter().for_each(Result::unwrap);
            fs::write(folder.join("numa_node"), numa_node).and_then(|()| symlink(folder, link)).unwrap();
        };
        for (bus, path, numa_node) in
            [(0x18, "root0/switch0/gpu", "0"), (0x2a, "root0/switch1/gpu", "0"), (0x9a, "root2/gpu", "1")]
        {
            device(path, numa_node, sys.join(format!("bus/pci/devices/0000:{bus:02x}:00.0")));
        }
        assert_eq!(nearest_card(&sys, [0, 0x18, 0], 0), None);
        for (name, path, numa_node, state) in [
            ("mlx5_0", "root0/switch0/a", "0", "4: ACTIVE\n"),
            ("mlx5_1", "root0/switch0/b", "0", "4: ACTIVE\n"),
            ("mlx5_2", "root0/switch1/c", "0", "1: DOWN\n"),
            ("mlx5_3", "root1/d", "1", "4: ACTIVE\n"),
        ] {
            let card = sys.join("class/infiniband").join(name);
            device(path, numa_node, card.join("device"));
            fs::create_dir_all(card.join("ports/1"))
                .and_then(|()| fs::write(card.join("ports/1/state"), state))
                .unwrap();
        }
        let chosen = [(0x18, 0), (0x18, 1), (0x2a, 2), (0x9a, 0)]
            .map(|(bus, rank)| nearest_card(&sys, [0, bus, 0], rank).unwrap());
        assert_eq!(chosen, ["mlx5_0:1", "mlx5_1:1", "mlx5_0:1", "mlx5_3:1"]);
        assert_eq!(nearest_card(&sys, [0, 0x77, 0], 0), None);
        fs::remove_dir_all(sys).unwrap();
    }
}
