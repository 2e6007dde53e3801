//! What the ledger stores about one claim, and its file format.

use serde::{Deserialize, Serialize};
use tranche_api::{
    config::Priority,
    device::Sharing,
    text::stable_hash,
    units::{Bytes, Capacity},
};

use crate::paths::ClaimUid;

const MAGIC: &str = "tranche-ledger";
const VERSION: u32 = 1;

/// All that is needed to set a claim up again with no API server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub uid: ClaimUid,
    pub namespace: String,
    pub name: String,
    /// Unix seconds.
    pub prepared_at: i64,
    pub grants: Vec<Grant>,
}

/// One result of the claim's allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub request: String,
    pub device: String,
    pub uuid: String,
    pub share_id: Option<String>,
    pub access: Access,
    pub booked: Capacity,
    pub priority: Priority,
    /// Time-sliced by its own choice, on a GPU that has MPS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opted_out_of_mps: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opted_out_of_shim: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Mps,
    Timeslice,
    /// A whole GPU or a MIG instance.
    Exclusive,
    /// Books nothing, and is held to nothing.
    Admin,
}

impl Access {
    pub fn sharing(self) -> Option<Sharing> {
        match self {
            Self::Mps => Some(Sharing::Mps),
            Self::Timeslice => Some(Sharing::Timeslice),
            Self::Exclusive | Self::Admin => None,
        }
    }
}

impl Grant {
    /// How its GPU was shared when it was prepared. `None` unless it is a share.
    pub(crate) fn gpu_sharing(&self) -> Option<Sharing> {
        if self.opted_out_of_mps {
            Some(Sharing::Mps)
        } else {
            self.access.sharing()
        }
    }

    /// The limits are in whole MiB.
    pub fn memory_limit(&self) -> Bytes {
        Bytes::mib(self.booked.memory.ceil_mib())
    }
}

impl Entry {
    /// A header with the version and a checksum of the very bytes that follow, then JSON.
    pub fn encode(&self) -> Vec<u8> {
        let body = serde_json::json!(self).to_string() + "\n";
        format!("{MAGIC} {VERSION} {:016x}\n{body}", stable_hash(&body)).into_bytes()
    }

    pub fn decode(file: &[u8]) -> Result<Self, String> {
        let (header, body) = str::from_utf8(file)
            .ok()
            .and_then(|text| text.split_once('\n'))
            .ok_or("it has no header")?;
        let [MAGIC, version, checksum] = header.split(' ').collect::<Vec<_>>()[..] else {
            return Err("it has no header".into());
        };
        match version.parse::<u32>() {
            Ok(VERSION) if checksum == format!("{:016x}", stable_hash(body)) => {
                serde_json::from_str(body).map_err(|error| error.to_string())
            }
            Ok(newer) if newer > VERSION => Err(format!(
                "it has format {newer}, and this release reads {VERSION}"
            )),
            _ => Err("it is truncated or corrupt".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &[u8] = include_bytes!("../../fixtures/ledger-v1");

    #[test]
    fn format_1_opens_whole_and_is_written_the_same() {
        let entry = Entry::decode(V1).unwrap();
        let accesses: Vec<_> = entry.grants.iter().map(|grant| grant.access).collect();
        assert_eq!(
            accesses,
            [
                Access::Mps,
                Access::Timeslice,
                Access::Exclusive,
                Access::Admin
            ]
        );
        assert_eq!(
            entry.grants[0].booked,
            Capacity {
                memory: Bytes::gib(3),
                sm_percent: 25,
                shares: 1
            }
        );
        assert_eq!(entry.encode(), V1);
    }

    #[test]
    fn what_a_claim_opted_out_of_is_stored_in_the_same_format() {
        let mut entry = Entry::decode(V1).unwrap();
        (
            entry.grants[1].opted_out_of_mps,
            entry.grants[1].opted_out_of_shim,
        ) = (true, true);
        let file = entry.encode();
        assert!(file.starts_with(b"tranche-ledger 1 "));
        assert_eq!(Entry::decode(&file), Ok(entry));
    }

    #[test]
    fn every_truncation_and_every_flipped_bit_is_noticed() {
        for at in 0..V1.len() {
            assert!(Entry::decode(&V1[..at]).is_err());
            let mut flipped = V1.to_vec();
            flipped[at] ^= 1 << (at % 8);
            assert!(Entry::decode(&flipped).is_err(), "byte {at}");
        }
    }
}
