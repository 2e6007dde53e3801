//! The ways in which a process holds a device's memory: blocks, virtual memory, pools and graphs.

use std::collections::BTreeMap;

use tranche_api::units::Bytes;

use super::driver::{Driver, Handle, Ordinal, current_context};
use crate::wire::{Code, Request, cuda_error::*};

pub type Address = u64;

/// A pool grows and shrinks by multiples of this.
const POOL_STEP: u64 = 32 << 20;

#[derive(Default)]
pub struct Memory {
    /// By address, or for an array by handle.
    blocks: BTreeMap<Address, Block>,
    address_space_used: u64,
    physical: BTreeMap<Handle, Physical>,
    mappings: BTreeMap<Address, Mapping>,
    pub pools: BTreeMap<Handle, Pool>,
    /// By device: its default pool, and the one that graphs draw from.
    default_pools: BTreeMap<Ordinal, Handle>,
    graph_pools: BTreeMap<Ordinal, Handle>,
    pub graphs: BTreeMap<Handle, Vec<GraphNode>>,
    /// By stream: the graph that it is captured into.
    pub captures: BTreeMap<Handle, Handle>,
}

#[derive(Clone, Copy)]
enum Block {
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

/// From `cuMemCreate`.
struct Physical {
    /// `None` for the host's memory.
    device: Option<Ordinal>,
    size: Bytes,
    /// Its handles and its mappings.
    references: u32,
}

struct Mapping {
    handle: Handle,
    size: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Pool {
    /// `None` for the host's memory.
    pub device: Option<Ordinal>,
    pub reserved: Bytes,
    pub used: Bytes,
    /// Freed on a stream that the program has not waited for. It can be used again, but not given
    /// back.
    pub freed_on_stream: Bytes,
    /// What it keeps when the program synchronises.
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
}

fn whole_steps(size: Bytes) -> Bytes {
    Bytes(size.0.div_ceil(POOL_STEP).saturating_mul(POOL_STEP))
}

impl Driver {
    pub fn new_address(&mut self, size: Bytes) -> Address {
        let address = (1 << 40) + self.memory.address_space_used;
        self.memory.address_space_used += whole_steps(size).0.clamp(POOL_STEP, 1 << 40);
        address
    }

    /// A block that ends with the current context. `key` is its address, or an array's handle.
    pub fn allocate(&mut self, key: Address, size: Bytes) -> Result<Address, Code> {
        let device = self.current_device()?;
        if size == Bytes(0) {
            self.call_in_context::<()>(&Request::Synchronize)?;
        } else {
            self.take(device, size)?;
        }
        self.memory.blocks.insert(
            key,
            Block::OfContext {
                context: current_context(),
                device,
                size,
            },
        );
        Ok(key)
    }

    pub fn free(&mut self, key: Address) -> Result<(), Code> {
        match self.memory.blocks.remove(&key).ok_or(INVALID_VALUE)? {
            Block::OfContext { device, size, .. } => self.give_back(device, size),
            Block::OfPool { pool: handle, size } => {
                let pool = self.pool(handle)?;
                pool.used = pool.used - size;
                if pool.destroyed {
                    self.trim(handle, Bytes(0))?;
                }
            }
        }
        Ok(())
    }

    pub fn free_blocks_of(&mut self, ended: Handle) {
        let is_own =
            |block: &Block| matches!(block, Block::OfContext { context, .. } if *context == ended);
        for (_, block) in self
            .memory
            .blocks
            .extract_if(.., |_, block| is_own(block))
            .collect::<Vec<_>>()
        {
            if let Block::OfContext { device, size, .. } = block {
                self.give_back(device, size);
            }
        }
    }

    pub fn create_physical(
        &mut self,
        device: Option<Ordinal>,
        size: Bytes,
    ) -> Result<Handle, Code> {
        device.map_or(Ok(()), |device| self.take(device, size))?;
        let handle = self.new_handle();
        self.memory.physical.insert(
            handle,
            Physical {
                device,
                size,
                references: 1,
            },
        );
        Ok(handle)
    }

    fn refer_to(&mut self, handle: Handle) -> Result<(), Code> {
        self.memory
            .physical
            .get_mut(&handle)
            .ok_or(INVALID_VALUE)?
            .references += 1;
        Ok(())
    }

    pub fn release_physical(&mut self, handle: Handle) -> Result<(), Code> {
        let physical = self.memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        physical.references -= 1;
        if physical.references == 0
            && let Some(Physical {
                device: Some(device),
                size,
                ..
            }) = self.memory.physical.remove(&handle)
        {
            self.give_back(device, size);
        }
        Ok(())
    }

    pub fn map(&mut self, address: Address, size: u64, handle: Handle) -> Result<(), Code> {
        self.refer_to(handle)?;
        self.memory
            .mappings
            .insert(address, Mapping { handle, size });
        Ok(())
    }

    pub fn unmap(&mut self, address: Address, size: u64) -> Result<(), Code> {
        let range = address..address.saturating_add(size);
        let mappings: Vec<_> = self
            .memory
            .mappings
            .extract_if(range, |_, _| true)
            .collect();
        mappings
            .into_iter()
            .try_for_each(|(_, mapping)| self.release_physical(mapping.handle))
    }

    pub fn retain_mapped(&mut self, address: Address) -> Result<Handle, Code> {
        let before = self.memory.mappings.range(..=address).next_back();
        let handle = before
            .filter(|(start, mapping)| address - **start < mapping.size)
            .ok_or(INVALID_VALUE)?
            .1
            .handle;
        self.refer_to(handle).map(|()| handle)
    }

    pub fn create_pool(&mut self, device: Option<Ordinal>) -> Handle {
        let handle = self.new_handle();
        self.memory.pools.insert(
            handle,
            Pool {
                device,
                ..Pool::default()
            },
        );
        handle
    }

    pub fn pool(&mut self, handle: Handle) -> Result<&mut Pool, Code> {
        self.memory.pools.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    pub fn default_pool(&mut self, device: Ordinal) -> Result<Handle, Code> {
        self.device(device)?;
        let handle = self
            .memory
            .default_pools
            .get(&device)
            .copied()
            .unwrap_or_else(|| self.create_pool(Some(device)));
        self.memory.default_pools.insert(device, handle);
        Ok(handle)
    }

    pub fn graph_pool(&mut self, device: Ordinal) -> Result<Handle, Code> {
        self.device(device)?;
        let handle = self
            .memory
            .graph_pools
            .get(&device)
            .copied()
            .unwrap_or_else(|| self.create_pool(Some(device)));
        self.memory.graph_pools.insert(device, handle);
        self.pool(handle)?.release_threshold = Bytes(u64::MAX);
        Ok(handle)
    }

    /// Makes room in a pool for `size` more.
    fn grow(&mut self, handle: Handle, size: Bytes) -> Result<(), Code> {
        let pool = *self.pool(handle)?;
        let growth = whole_steps(pool.used + size) - pool.reserved;
        if let Some(device) = pool.device.filter(|_| growth > Bytes(0)) {
            self.take(device, growth)?;
        }
        self.pool(handle)?.reserved = pool.reserved + growth;
        Ok(())
    }

    pub fn trim(&mut self, handle: Handle, keep: Bytes) -> Result<(), Code> {
        let pool = self.pool(handle)?;
        let spare = pool.reserved - whole_steps((pool.used + pool.freed_on_stream).max(keep));
        pool.reserved = pool.reserved - spare;
        if let Some(device) = pool.device.filter(|_| spare > Bytes(0)) {
            self.give_back(device, spare);
        }
        Ok(())
    }

    fn allocate_from(&mut self, pool: Handle, address: Address, size: Bytes) -> Result<(), Code> {
        self.grow(pool, size)?;
        let state = self.pool(pool)?;
        state.used = state.used + size;
        state.freed_on_stream = state.freed_on_stream - size;
        self.memory
            .blocks
            .insert(address, Block::OfPool { pool, size });
        Ok(())
    }

    pub fn allocate_async(
        &mut self,
        size: Bytes,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Result<Address, Code> {
        let device = self.device_of(self.context_of(stream))?;
        let address = self.new_address(size);
        if let Some(&graph) = self.memory.captures.get(&stream) {
            self.add_node(
                graph,
                GraphNode::Allocate {
                    device,
                    address,
                    size,
                },
            )?;
        } else {
            let pool = pool.map_or_else(|| self.default_pool(device), Ok)?;
            self.allocate_from(pool, address, size)?;
        }
        Ok(address)
    }

    pub fn free_async(&mut self, address: Address, stream: Handle) -> Result<(), Code> {
        if let Some(&graph) = self.memory.captures.get(&stream) {
            return self.add_node(graph, GraphNode::Free(address));
        }
        if let Some(&Block::OfPool { pool, size }) = self.memory.blocks.get(&address) {
            let pool = self.pool(pool)?;
            pool.freed_on_stream = pool.freed_on_stream + size;
        }
        self.free(address)
    }

    pub fn synchronize(&mut self) -> Result<(), Code> {
        self.call_in_context::<()>(&Request::Synchronize)?;
        self.memory
            .pools
            .values_mut()
            .for_each(|pool| pool.freed_on_stream = Bytes(0));
        self.memory
            .pools
            .clone()
            .into_iter()
            .try_for_each(|(handle, pool)| self.trim(handle, pool.release_threshold))
    }

    pub fn create_graph(&mut self, nodes: Vec<GraphNode>) -> Handle {
        let handle = self.new_handle();
        self.memory.graphs.insert(handle, nodes);
        handle
    }

    pub fn graph(&mut self, handle: Handle) -> Result<&mut Vec<GraphNode>, Code> {
        self.memory.graphs.get_mut(&handle).ok_or(INVALID_VALUE)
    }

    pub fn add_node(&mut self, graph: Handle, node: GraphNode) -> Result<(), Code> {
        self.graph(graph).map(|nodes| nodes.push(node))
    }

    /// Reserves the most that the graph holds at one time.
    pub fn upload(&mut self, graph: Handle) -> Result<(), Code> {
        let mut live = BTreeMap::new();
        for node in self.graph(graph)?.clone() {
            match node {
                GraphNode::Free(address) => drop(live.remove(&address)),
                GraphNode::Allocate {
                    device,
                    address,
                    size,
                } => {
                    live.insert(address, (device, size));
                    let held = live
                        .values()
                        .filter(|(other, _)| *other == device)
                        .map(|(_, size)| *size)
                        .sum();
                    let pool = self.graph_pool(device)?;
                    self.grow(pool, held)?;
                }
            }
        }
        Ok(())
    }

    pub fn launch(&mut self, graph: Handle) -> Result<(), Code> {
        self.upload(graph)?;
        self.graph(graph)?
            .clone()
            .into_iter()
            .try_for_each(|node| match node {
                GraphNode::Free(address) => self.free(address),
                GraphNode::Allocate { address, .. }
                    if self.memory.blocks.contains_key(&address) =>
                {
                    Err(INVALID_VALUE)
                }
                GraphNode::Allocate {
                    device,
                    address,
                    size,
                } => {
                    let pool = self.graph_pool(device)?;
                    self.allocate_from(pool, address, size)
                }
            })
    }
}
