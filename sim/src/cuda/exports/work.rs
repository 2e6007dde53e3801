//! CUDA's functions that keep a GPU busy. They take time, and compute nothing.

use std::time::{Duration, Instant};

use super::arguments::Unused;
use crate::{
    cuda::{
        driver::{wait_for_work, with_driver},
        records::{Address, GraphNode, Handle},
    },
    ffi::exports,
    wire::{
        Code, Engine,
        cuda_error::{INVALID_VALUE, NOT_READY},
    },
};

const MEMSET_DURATION: Duration = Duration::from_millis(20);
/// That is 10 GB/s.
const BYTES_PER_NANOSECOND: u64 = 10;

exports!(
    fn cuMemsetD8_v2(_address: Address, _value: u8, _size: u64) -> Result<(), Code> {
        with_driver(|driver| driver.submit(Engine::Sms, MEMSET_DURATION))
    }

    // A kernel takes a microsecond for each block of its grid's width.
    fn cuLaunchKernel(
        _function: Handle,
        grid_width: u32,
        _grid_height: u32,
        _grid_depth: u32,
        _block_width: u32,
        _block_height: u32,
        block_depth: u32,
        _shared_memory: u32,
        stream: Handle,
        _parameters: Unused,
        _extra: Unused,
    ) -> Result<(), Code> {
        if grid_width == 0 || !(1..=64).contains(&block_depth) {
            return Err(INVALID_VALUE);
        }
        let duration = Duration::from_micros(grid_width.into());
        with_driver(|driver| match driver.memory.captures.get(&stream) {
            Some(&graph) => driver.add_node(graph, GraphNode::Kernel(duration)),
            None => driver.submit(Engine::Sms, duration),
        })
    }

    // The host's memory is left as it is.
    fn cuMemcpyDtoH_v2(_host: Unused, _device: Address, size: u64) -> Result<(), Code> {
        let duration = Duration::from_nanos(size / BYTES_PER_NANOSECOND);
        with_driver(|driver| driver.submit(Engine::Sms, duration))?;
        wait_for_work()
    }

    fn cuStreamQuery(_stream: Handle) -> Result<(), Code> {
        let end = with_driver(|driver| Ok(driver.busy_until))?;
        if Instant::now() < end {
            Err(NOT_READY)
        } else {
            Ok(())
        }
    }

    // This stands for NVIDIA's library of video encoding, whose calls the shim does not see.
    fn simEncodeVideo(microseconds: u32) -> Result<(), Code> {
        with_driver(|driver| {
            driver.submit(
                Engine::VideoEncoder,
                Duration::from_micros(microseconds.into()),
            )
        })
    }
);
