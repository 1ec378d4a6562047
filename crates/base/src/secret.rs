//! What the ranks of a job know and strangers do not. It is never sent: ranks send proofs that they know it, and salts
//! from which each derives the next one.

use bytemuck::{Pod, Zeroable};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

/// Shows that its maker knew a secret, and tells nothing of it.
pub type Proof = [u8; 16];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Secret(pub [u8; 16]);

/// Sixteen bytes that follow from some terms.
pub fn digest(terms: impl AsRef<[u8]>) -> [u8; 16] {
    bytemuck::pod_read_unaligned(&Sha256::digest(terms)[..16])
}

/// Two digits for each byte.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Secret {
    fn mac(&self, purpose: &str, data: &[u8]) -> Hmac<Sha256> {
        // HMAC pads a shorter key with zeros, too.
        let mut key = [0; 64];
        key[..self.0.len()].copy_from_slice(&self.0);
        Hmac::new(&key.into()).chain_update(purpose).chain_update([0]).chain_update(data)
    }

    /// A proof holds only for its `purpose` and `data`.
    pub fn prove(&self, purpose: &str, data: &[u8]) -> Proof {
        bytemuck::pod_read_unaligned(&self.mac(purpose, data).finalize().into_bytes()[..16])
    }

    /// Its time tells nothing of the right proof.
    pub fn verifies(&self, purpose: &str, data: &[u8], proof: &Proof) -> bool {
        self.mac(purpose, data).verify_truncated_left(proof).is_ok()
    }

    /// A further secret, which all who know this one get from the same `salt`.
    pub fn derive(&self, salt: &[u8]) -> Self {
        Self(self.prove("derive", salt))
    }
}
