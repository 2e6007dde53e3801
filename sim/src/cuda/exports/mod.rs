//! The functions that the simulated `libcuda.so.1` exports, in one file for each part of the driver
//! API.
#![allow(unsafe_code, non_snake_case)]

mod arguments;
mod arrays;
mod blocks;
mod checkpoints;
mod contexts;
mod devices;
mod graphs;
mod lookup;
mod modules;
mod pools;
mod virtual_memory;
mod work;
