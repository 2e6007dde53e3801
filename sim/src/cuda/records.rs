//! The records that the simulated `libcuda.so.1` keeps of the memory that its process holds.

use std::{collections::BTreeMap, time::Duration};

use tranche_api::units::Bytes;

/// A device's number in this process.
pub type Ordinal = i32;
/// Identifies a context, a stream, a pool or another object.
pub type Handle = u64;
pub type Address = u64;

/// All the memory that the process holds.
#[derive(Default)]
pub struct Memory {
    /// The key is the address, or the handle for an array or a module.
    pub blocks: BTreeMap<Address, Block>,
    pub address_space_used: u64,
    pub physical: BTreeMap<Handle, Physical>,
    pub mappings: BTreeMap<Address, Mapping>,
    pub pools: BTreeMap<Handle, Pool>,
    /// Each device's default pool.
    pub default_pools: BTreeMap<Ordinal, Handle>,
    /// The pool on each device that graphs allocate from.
    pub graph_pools: BTreeMap<Ordinal, Handle>,
    pub graphs: BTreeMap<Handle, Vec<GraphNode>>,
    /// The graph that each stream is being captured into.
    pub captures: BTreeMap<Handle, Handle>,
}

/// An allocation, which belongs either to a context or to a pool.
#[derive(Clone, Copy)]
pub enum Block {
    OfContext {
        context: Handle,
        device: Ordinal,
        size: Bytes,
    },
    OfPool {
        pool: Handle,
        size: Bytes,
    },
}

/// Memory from `cuMemCreate`.
pub struct Physical {
    /// `None` for the host's memory.
    pub device: Option<Ordinal>,
    pub size: Bytes,
    /// The number of its handles and mappings. The memory is freed when none is left.
    pub references: u32,
}

pub struct Mapping {
    pub handle: Handle,
    pub size: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Pool {
    /// `None` for the host's memory.
    pub device: Option<Ordinal>,
    pub reserved: Bytes,
    pub used: Bytes,
    /// Memory that was freed on a stream which the program has not waited for. The pool can use it
    /// again, but cannot give it back.
    pub freed_on_stream: Bytes,
    /// How much the pool keeps when the program synchronises.
    pub release_threshold: Bytes,
    pub destroyed: bool,
}

#[derive(Clone, Copy)]
pub enum GraphNode {
    Allocate {
        device: Ordinal,
        address: Address,
        size: Bytes,
    },
    Free(Address),
    Kernel(Duration),
}
