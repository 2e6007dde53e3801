//! Simulates how CUDA takes and frees a device's memory for blocks, virtual memory, memory pools
//! and graphs.

use std::collections::BTreeMap;

use tranche_api::units::Bytes;

use super::{
    driver::{Driver, current_context},
    records::{Address, Block, GraphNode, Handle, Mapping, Ordinal, Physical, Pool},
};
use crate::wire::{Code, Engine, Request, cuda_error::INVALID_VALUE};

/// A pool grows and shrinks by multiples of this.
const POOL_STEP: u64 = 32 << 20;
const FIRST_ADDRESS: Address = 1 << 40;
/// No allocation takes more of the address space than this, so that addresses do not overflow.
const MAX_ADDRESS_RANGE: u64 = 1 << 40;

fn round_up_to_step(size: Bytes) -> Bytes {
    Bytes(size.0.div_ceil(POOL_STEP).saturating_mul(POOL_STEP))
}

impl Driver {
    pub fn new_address(&mut self, size: Bytes) -> Address {
        let address = FIRST_ADDRESS + self.memory.address_space_used;
        self.memory.address_space_used +=
            round_up_to_step(size).0.clamp(POOL_STEP, MAX_ADDRESS_RANGE);
        address
    }

    /// Allocates a block that ends with the current context. `key` is its address, or the handle of
    /// an array or a module.
    pub fn allocate(&mut self, key: Address, size: Bytes) -> Result<Address, Code> {
        let device = self.current_device()?;
        if size == Bytes(0) {
            // There is nothing to ask for, but the call still fails if the context has an error.
            self.call_in_context::<()>(&Request::Synchronize)?;
        } else {
            self.acquire_memory(device, size)?;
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
            Block::OfContext { device, size, .. } => self.release_memory(device, size),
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

    pub fn create_physical(
        &mut self,
        device: Option<Ordinal>,
        size: Bytes,
    ) -> Result<Handle, Code> {
        if let Some(device) = device {
            self.acquire_memory(device, size)?;
        }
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

    fn add_reference(&mut self, handle: Handle) -> Result<(), Code> {
        let physical = self.memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        physical.references += 1;
        Ok(())
    }

    pub fn release_physical(&mut self, handle: Handle) -> Result<(), Code> {
        let physical = self.memory.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        physical.references -= 1;
        if physical.references == 0
            && let Some(freed) = self.memory.physical.remove(&handle)
            && let Some(device) = freed.device
        {
            self.release_memory(device, freed.size);
        }
        Ok(())
    }

    pub fn map(&mut self, address: Address, size: u64, handle: Handle) -> Result<(), Code> {
        self.add_reference(handle)?;
        self.memory
            .mappings
            .insert(address, Mapping { handle, size });
        Ok(())
    }

    pub fn unmap(&mut self, address: Address, size: u64) -> Result<(), Code> {
        let range = address..address.saturating_add(size);
        let mappings = &mut self.memory.mappings;
        let removed: Vec<_> = mappings.extract_if(range, |_, _| true).collect();
        for (_, mapping) in removed {
            self.release_physical(mapping.handle)?;
        }
        Ok(())
    }

    /// Returns another handle to the memory that is mapped at `address`.
    pub fn retain_mapped(&mut self, address: Address) -> Result<Handle, Code> {
        let nearest = self.memory.mappings.range(..=address).next_back();
        let (start, mapping) = nearest.ok_or(INVALID_VALUE)?;
        if address - start >= mapping.size {
            return Err(INVALID_VALUE);
        }
        let handle = mapping.handle;
        self.add_reference(handle)?;
        Ok(handle)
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
        let handle = match self.memory.default_pools.get(&device) {
            Some(&handle) => handle,
            None => self.create_pool(Some(device)),
        };
        self.memory.default_pools.insert(device, handle);
        Ok(handle)
    }

    pub fn graph_pool(&mut self, device: Ordinal) -> Result<Handle, Code> {
        self.device(device)?;
        let handle = match self.memory.graph_pools.get(&device) {
            Some(&handle) => handle,
            None => self.create_pool(Some(device)),
        };
        self.memory.graph_pools.insert(device, handle);
        // Graphs keep their memory until the program trims it.
        self.pool(handle)?.release_threshold = Bytes(u64::MAX);
        Ok(handle)
    }

    /// Makes room in a pool for `size` more.
    fn grow(&mut self, handle: Handle, size: Bytes) -> Result<(), Code> {
        let pool = *self.pool(handle)?;
        let growth = round_up_to_step(pool.used + size) - pool.reserved;
        if let Some(device) = pool.device
            && growth > Bytes(0)
        {
            self.acquire_memory(device, growth)?;
        }
        self.pool(handle)?.reserved = pool.reserved + growth;
        Ok(())
    }

    /// Makes a pool give back what it does not need, down to `keep`.
    pub fn trim(&mut self, handle: Handle, keep: Bytes) -> Result<(), Code> {
        let pool = self.pool(handle)?;
        let needed = (pool.used + pool.freed_on_stream).max(keep);
        let spare = pool.reserved - round_up_to_step(needed);
        pool.reserved = pool.reserved - spare;
        if let Some(device) = pool.device
            && spare > Bytes(0)
        {
            self.release_memory(device, spare);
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

    /// If the stream is being captured, this only adds a node to its graph.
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
            let pool = match pool {
                Some(pool) => pool,
                None => self.default_pool(device)?,
            };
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
        let handles: Vec<Handle> = self.memory.pools.keys().copied().collect();
        for handle in handles {
            let pool = self.pool(handle)?;
            pool.freed_on_stream = Bytes(0);
            let keep = pool.release_threshold;
            self.trim(handle, keep)?;
        }
        Ok(())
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
        self.graph(graph)?.push(node);
        Ok(())
    }

    /// Reserves the most that the graph holds at one time.
    pub fn upload(&mut self, graph: Handle) -> Result<(), Code> {
        let mut live_sizes: BTreeMap<Ordinal, BTreeMap<Address, Bytes>> = BTreeMap::new();
        for node in self.graph(graph)?.clone() {
            match node {
                GraphNode::Kernel(_) => {}
                GraphNode::Free(address) => {
                    for on_device in live_sizes.values_mut() {
                        on_device.remove(&address);
                    }
                }
                GraphNode::Allocate {
                    device,
                    address,
                    size,
                } => {
                    let on_device = live_sizes.entry(device).or_default();
                    on_device.insert(address, size);
                    let held = on_device.values().copied().sum();
                    let pool = self.graph_pool(device)?;
                    self.grow(pool, held)?;
                }
            }
        }
        Ok(())
    }

    pub fn launch(&mut self, graph: Handle) -> Result<(), Code> {
        self.upload(graph)?;
        for node in self.graph(graph)?.clone() {
            match node {
                GraphNode::Kernel(duration) => self.submit(Engine::Sms, duration)?,
                GraphNode::Free(address) => self.free(address)?,
                GraphNode::Allocate {
                    device,
                    address,
                    size,
                } => {
                    // The program has to free this block before it launches the graph again.
                    if self.memory.blocks.contains_key(&address) {
                        return Err(INVALID_VALUE);
                    }
                    let pool = self.graph_pool(device)?;
                    self.allocate_from(pool, address, size)?;
                }
            }
        }
        Ok(())
    }
}
