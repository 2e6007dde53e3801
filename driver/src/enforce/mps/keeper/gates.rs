//! Keeps a gate open for each share of one GPU. The gates outlast a restart of the daemon, so a
//! process that starts meanwhile gets an error, and does not run without MPS.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use anyhow::Result;
use fs_err as fs;

use crate::{
    enforce::mps::protocol::{Dirs, daemon_pipe},
    host::{
        files,
        mps::{
            Namespace, Protocol,
            gate::{self, Gate},
        },
        paths::ClaimUid,
    },
};

/// The name of the gate for containers that a keeper before 0.3.0 has left.
const EARLIER: &str = "earlier";

pub struct Gates {
    dirs: Dirs,
    by_claim: BTreeMap<ClaimUid, BTreeMap<String, Gate>>,
    earlier: Option<Gate>,
}

impl Gates {
    pub fn new(dirs: Dirs) -> Self {
        Self {
            dirs,
            by_claim: BTreeMap::new(),
            earlier: None,
        }
    }

    pub fn has(&self, claim: &ClaimUid) -> bool {
        self.by_claim.contains_key(claim)
    }

    pub fn has_clients(&self) -> bool {
        let gates = self.by_claim.values().flat_map(BTreeMap::values);
        gates.chain(&self.earlier).any(Gate::has_clients)
    }

    fn open_one(&self, name: &str, protocol: Protocol) -> Result<Gate> {
        let pipe = daemon_pipe(&self.dirs.daemon(), protocol, name);
        Gate::open(&self.dirs.gates().join(name), &pipe)
    }

    pub fn open(
        &mut self,
        claim: &ClaimUid,
        shares: &[Namespace],
        protocol: Protocol,
    ) -> Result<()> {
        let mut gates = BTreeMap::new();
        for Namespace { name, .. } in shares {
            gates.insert(name.clone(), self.open_one(name, protocol)?);
        }
        self.by_claim.insert(claim.clone(), gates);
        Ok(())
    }

    /// Those containers have the old daemon's pipe directory mounted, and can write to it. So the
    /// socket is made elsewhere, and they get only a link to it.
    pub fn open_for_earlier_containers(&mut self, protocol: Protocol) -> Result<()> {
        let pipe = self.dirs.0.join("pipe");
        if self.earlier.is_some() || protocol != Protocol::V2 || !pipe.exists() {
            return Ok(());
        }
        self.earlier = Some(self.open_one(EARLIER, protocol)?);
        files::remove(&pipe.join(gate::SOCKET))?;
        let socket = self.dirs.gates().join(EARLIER).join(gate::SOCKET);
        Ok(fs::hard_link(socket, pipe.join(gate::SOCKET))?)
    }

    pub fn close_except(&mut self, kept: &BTreeSet<ClaimUid>) -> io::Result<()> {
        if kept.is_empty() {
            self.earlier = None;
        }
        let closed = self
            .by_claim
            .extract_if(.., |claim, _| !kept.contains(claim));
        for (name, _) in closed.flat_map(|(_, gates)| gates) {
            files::remove_dir(&self.dirs.gates().join(name))?;
        }
        Ok(())
    }
}
