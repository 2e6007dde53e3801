//! The shim: two libraries that a container loads as `libcuda.so.1` and `libnvidia-ml.so.1`, in
//! front of NVIDIA's. They report the share as the card's memory, and refuse an allocation that
//! would exceed it. They also tell the driver when the share is active, and what was refused.
//!
//! Each library defines only the functions that it changes, and names NVIDIA's file as a
//! dependency. The loader finds every other function there.
//!
//! The driver's build script compiles this crate once for each library, without `std`, so that it
//! loads on any glibc. Cargo's own build of it gives the driver [`format`].
#![no_std]
#![allow(
    unsafe_code,
    reason = "the whole crate sits between a C program and a C library"
)]
#![cfg_attr(
    not(shared_object),
    allow(dead_code, reason = "only the shared objects export the C functions")
)]

extern crate alloc;

mod activity;
#[cfg(not(library = "nvml"))]
mod cuda;
pub mod format;
mod gpu;
mod libc;
mod mutex;
#[cfg(not(library = "cuda"))]
mod nvml;
#[cfg(shared_object)]
mod runtime;
mod share;
mod wrap;
