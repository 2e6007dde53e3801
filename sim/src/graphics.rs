//! Imitates a program that draws, such as a desktop or a renderer. Its memory goes through neither
//! CUDA nor MPS, so neither the shim nor an MPS limit sees it.

use std::{thread, time::Duration};

use anyhow::{Context, Result, anyhow};
use tranche_api::units::Bytes;

use crate::wire::{Engine, Node, Request, Role, Root, cuda_error::UNKNOWN};

const PERIOD: Duration = Duration::from_millis(500);

/// Holds `memory` of the first GPU that this process can see, and keeps that a little busy, until the process is stopped.
pub fn draw(memory: Bytes, driver_root: Root) -> Result<()> {
    let root = Root::own().unwrap_or(driver_root);
    let failed = |code| anyhow!("the GPU refuses with error {code}");
    let node: Node = root.call(&Request::Node).map_err(failed)?;
    let gpu = node.gpus.iter().find(|gpu| root.sees(gpu));
    let open = Request::Open {
        device: gpu.context("there is no GPU")?.uuid.clone(),
        role: Role::Graphics,
    };
    let mut connection = root.connect()?;
    connection.call::<u32>(&open, UNKNOWN).map_err(failed)?;
    connection
        .call::<()>(&Request::Allocate(memory), UNKNOWN)
        .map_err(failed)?;
    println!("allocated {memory}");
    let frames = Request::Work {
        engine: Engine::Sms,
        duration: PERIOD / 10,
    };
    loop {
        connection.call::<()>(&frames, UNKNOWN).map_err(failed)?;
        thread::sleep(PERIOD);
    }
}
