//! Pins the signatures that the last release's functions had. The test is that this file compiles.
//!
//! Most functions are coerced to a function pointer. One that is async or returns `impl Trait` has
//! no type that can be written down, so it is called from a function with its old signature.
#![allow(dead_code, reason = "these functions only have to compile")]
#![allow(clippy::type_complexity, reason = "each type spells out a signature")]

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use k8s_openapi::api::resource::v1::{DeviceRequestAllocationResult, ResourceClaim};
use kube::Client;
use serde_json::Value;
use tranche_api::{
    cluster::Cluster,
    device::{Offer, Sharing},
    event::Notice,
    units::Bytes,
};
use tranche_controller::{
    place::{self, Strategy},
    translate::{self, Settings},
    world::World,
};
use tranche_driver::{
    cdi::{self, Part, Spec, Supply},
    config::Config,
    grant::{self, Refusal},
    hook,
    inventory::Inventory,
    keeper::protocol::{self, Request, Running},
    ledger::{Entry, Grant, NoRoom},
    monitor::{InventoryReceiver, Monitor},
    mps,
    paths::{ClaimUid, Paths},
    publish,
    report::{self, Means},
    root::{DriverRoot, Host},
    watchdog::cgroup,
};

const _: fn(&World, &str, &mut Value, Strategy) -> Result<(), String> = place::gate;
const _: fn(&mut Value, Settings) -> Result<Vec<String>, String> = translate::translate_pod;
const _: fn(&mut Value, Option<&Value>, Settings) -> Result<(), String> =
    translate::translate_workload;

const _: fn(&Host, &DriverRoot) -> Result<(), String> = mps::probe;
const _: fn(&Paths, &Request, Duration) -> Result<Vec<Running>, String> = protocol::call;
const _: fn(&[u8]) -> Result<Entry, String> = Entry::decode;
const _: fn(&Entry) -> Vec<u8> = Entry::encode;

const _: fn(&str) -> Option<&str> = cgroup::own_path;
const _: fn(&str) -> Option<u64> = cgroup::start_time;

fn container_ids(file: &str) -> impl Iterator<Item = &str> {
    cgroup::container_ids(file)
}

const _: fn(&Entry, &ResourceClaim, &str) -> bool = grant::is_current;

fn results<'a>(
    claim: &'a ResourceClaim,
    node: &'a str,
) -> impl Iterator<Item = &'a DeviceRequestAllocationResult> {
    grant::results(claim, node)
}

fn entry<'a>(
    uid: &ClaimUid,
    claim: &ResourceClaim,
    node: &str,
    offer: impl Fn(&str) -> Option<&'a Offer>,
    now: i64,
) -> Result<Entry, Refusal> {
    grant::entry(uid, claim, node, offer, now)
}

const _: fn(&Part) -> String = Part::id;
const _: fn(&Entry) -> Vec<Part> = cdi::parts;
const _: fn(&DriverRoot, &[String], &[(Part, Supply)]) -> Spec = cdi::spec;

const _: fn(&Client, Notice) = report::event;
const _: fn(&Entry, &str, fn(&Grant) -> Means) -> Value = report::prepared;
const _: fn(&ResourceClaim, &str, &NoRoom) -> Value = report::refusal;

async fn write_status(client: &Client, patch: &Value) -> Result<()> {
    report::write_status(client, patch).await
}

const _: fn(&Paths, hook::Options) -> Result<()> = hook::run;
const _: fn(&Paths) -> Vec<(ClaimUid, PathBuf)> = hook::list;
const _: fn(&Paths) -> BTreeMap<ClaimUid, Result<(), String>> = hook::outcomes;
const _: fn(&Paths) -> Result<Vec<String>> = hook::install;
const _: fn(&Path, &str, Bytes, &str) -> [String; 4] = hook::arguments;

async fn probe(client: &Client, node: &str) -> Result<Cluster> {
    publish::probe(client, node).await
}

async fn sync(
    client: &Client,
    node: &str,
    offers: &[Offer],
    cluster: &mut Option<Cluster>,
) -> Result<()> {
    publish::sync(client, node, offers, cluster).await
}

async fn keep_published(client: Client, node: String, inventory: InventoryReceiver) {
    publish::keep_published(client, node, inventory).await
}

const _: fn(&str, Host, Arc<Config>, fn() -> BTreeMap<String, Sharing>) -> Monitor = Monitor::new;
const _: fn(&mut Monitor) -> Inventory = Monitor::discover;
