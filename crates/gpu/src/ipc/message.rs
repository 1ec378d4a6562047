//! What an exporter and an importer tell each other, and where they meet.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tutti_base::secret::hex;
use tutti_control::node::MemberList;

/// Each names an export by its number.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Opens memory from `cuMemAlloc`. It is answered.
    Open { export: u64, handle: [u64; 8] },
    /// Maps one of the allocations of `total` bytes of virtual memory, whose descriptor comes with it. The last is answered.
    Map { export: u64, total: usize, offset: usize, bytes: usize },
    /// None of the owner's calls on it is in flight. It is answered.
    Close { export: u64 },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Reply {
    pub(super) export: u64,
    /// Where the importer now has it, if anywhere.
    pub(super) start: Option<usize>,
}

/// That of a rank's importer. Anybody can list it, so it must not give the secret away.
pub(super) fn socket_name(member_list: &MemberList, rank: usize) -> String {
    let digest = Sha256::digest(format!("ipc {:?} {rank}", member_list.name));
    format!("tutti-ipc-{}", hex(&digest[..16]))
}
