//! What the ledger stores about one claim, and the format of its file.

use serde::{Deserialize, Serialize};
use tranche_api::{
    config::Priority,
    device::Sharing,
    text::stable_hash,
    units::{Bytes, Capacity},
};

use crate::host::paths::ClaimUid;

const MAGIC: &str = "tranche-ledger";
const VERSION: u32 = 1;

/// All that is needed to set a claim up again with no API server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedClaim {
    pub uid: ClaimUid,
    pub namespace: String,
    pub name: String,
    /// In Unix seconds.
    pub prepared_at: i64,
    /// The claim's devices on this node.
    #[serde(rename = "grants")]
    pub devices: Vec<PreparedDevice>,
}

/// One result of a claim's allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PreparedDevice {
    pub request: String,
    /// The device's name in the ResourceSlice.
    pub device: String,
    pub uuid: String,
    pub share_id: Option<String>,
    pub access: Access,
    pub booked: Capacity,
    pub priority: Priority,
    /// Whether the claim chose time-slicing on a GPU that has MPS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opted_out_of_mps: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub opted_out_of_shim: bool,
    /// The most that MPS lets one process allocate, if that is less than the share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process_memory_limit: Option<Bytes>,
    #[serde(default, skip_serializing_if = "Burst::is_none")]
    pub burst: Burst,
}

/// What a share may use beyond what it has booked, while that is idle.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Burst {
    pub memory: Option<Bytes>,
    pub sm_percent: Option<u64>,
    /// Why a limit is lower than the claim has asked for.
    pub notes: Vec<String>,
}

impl Burst {
    fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn forbid_memory(&mut self, reason: &str) {
        if self.memory.take().is_some() {
            self.notes
                .push(format!("the memory limit is the request, because {reason}"));
        }
    }
}

/// How a claim uses a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    Mps,
    Timeslice,
    /// It has a whole GPU or a MIG instance to itself.
    Exclusive,
    /// It has `adminAccess`, so it books nothing and is held to nothing.
    Admin,
}

impl Access {
    /// Returns `None` unless this is a share.
    pub fn sharing(self) -> Option<Sharing> {
        match self {
            Self::Mps => Some(Sharing::Mps),
            Self::Timeslice => Some(Sharing::Timeslice),
            Self::Exclusive | Self::Admin => None,
        }
    }
}

impl PreparedDevice {
    pub(crate) fn is_share(&self) -> bool {
        self.access.sharing().is_some()
    }

    /// How its GPU was shared when it was prepared. This is `None` unless it is a share.
    pub(crate) fn gpu_sharing(&self) -> Option<Sharing> {
        if self.opted_out_of_mps {
            return Some(Sharing::Mps);
        }
        self.access.sharing()
    }

    /// The booked memory, rounded up to the whole MiB in which limits are set.
    pub(crate) fn memory_request(&self) -> Bytes {
        Bytes::mib(self.booked.memory.ceil_mib())
    }

    /// The most memory that it can hold.
    pub fn memory_limit(&self) -> Bytes {
        self.burst.memory.unwrap_or(self.memory_request())
    }

    /// The most that it can use of the SMs, or 0 if they are not capped.
    pub(crate) fn sm_limit(&self) -> u64 {
        self.burst.sm_percent.unwrap_or(self.booked.sm_percent)
    }
}

/// Why a ledger file cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it has no header")]
    NoHeader,
    #[error("it has format {0}, and this release reads {VERSION}")]
    NewerFormat(u32),
    #[error("it is truncated or corrupt")]
    Corrupt,
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

fn checksum(body: &str) -> String {
    format!("{:016x}", stable_hash(body))
}

impl PreparedClaim {
    /// Lists what the claim has of one device.
    pub(crate) fn on_device<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = &'a PreparedDevice> {
        self.devices
            .iter()
            .filter(move |prepared| prepared.device == name)
    }

    pub(crate) fn uses(&self, device: &str) -> bool {
        self.on_device(device).next().is_some()
    }

    /// Lists the devices on which the claim books something.
    pub(crate) fn booking(&self) -> impl Iterator<Item = &PreparedDevice> {
        self.devices
            .iter()
            .filter(|prepared| prepared.access != Access::Admin)
    }

    /// The file is a header line with the version and a checksum of the rest, and a line of JSON.
    pub fn encode(&self) -> Vec<u8> {
        let body = serde_json::json!(self).to_string() + "\n";
        format!("{MAGIC} {VERSION} {}\n{body}", checksum(&body)).into_bytes()
    }

    pub fn parse(file: &[u8]) -> Result<Self, FormatError> {
        let text = str::from_utf8(file).map_err(|_| FormatError::NoHeader)?;
        let (header, body) = text.split_once('\n').ok_or(FormatError::NoHeader)?;
        let words: Vec<&str> = header.split(' ').collect();
        let [MAGIC, version, stored_checksum] = words[..] else {
            return Err(FormatError::NoHeader);
        };
        match version.parse() {
            Ok(VERSION) if stored_checksum == checksum(body) => Ok(serde_json::from_str(body)?),
            Ok(newer) if newer > VERSION => Err(FormatError::NewerFormat(newer)),
            _ => Err(FormatError::Corrupt),
        }
    }

    /// Makes a claim with one MPS share of `gpu-1f3a9c20`: 3Gi, 25% of the SMs and low priority.
    #[cfg(test)]
    pub(crate) fn example(name: &str) -> Self {
        let mut claim = Self::parse(include_bytes!("../../../fixtures/ledger-v1")).unwrap();
        claim.uid = ClaimUid::parse(name).unwrap();
        claim.name = name.into();
        claim.devices.truncate(1);
        claim
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &[u8] = include_bytes!("../../../fixtures/ledger-v1");

    #[test]
    fn format_1_opens_whole_and_is_written_the_same() {
        let claim = PreparedClaim::parse(V1).unwrap();
        let accesses: Vec<_> = claim
            .devices
            .iter()
            .map(|prepared| prepared.access)
            .collect();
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
            claim.devices[0].booked,
            Capacity {
                memory: Bytes::gib(3),
                sm_percent: 25,
                shares: 1
            }
        );
        assert_eq!(claim.encode(), V1);
    }

    #[test]
    fn what_a_claim_opted_out_of_is_stored_in_the_same_format() {
        let mut claim = PreparedClaim::parse(V1).unwrap();
        claim.devices[1].opted_out_of_mps = true;
        claim.devices[1].opted_out_of_shim = true;
        claim.devices[0].burst.memory = Some(Bytes::gib(12));
        let file = claim.encode();
        assert!(file.starts_with(b"tranche-ledger 1 "));
        assert_eq!(PreparedClaim::parse(&file).unwrap(), claim);
    }

    #[test]
    fn every_truncation_and_every_flipped_bit_is_noticed() {
        for position in 0..V1.len() {
            assert!(PreparedClaim::parse(&V1[..position]).is_err());
            let mut flipped = V1.to_vec();
            flipped[position] ^= 1 << (position % 8);
            assert!(PreparedClaim::parse(&flipped).is_err(), "byte {position}");
        }
    }
}
