//! Records what this process holds on its GPUs, so that the shim knows how much to take off the
//! share's use when something is freed.

use alloc::{collections::BTreeMap, vec::Vec};
use core::sync::atomic::{
    AtomicUsize,
    Ordering::{Acquire, Release},
};

use super::api::{self, Address, Device, Handle};
use crate::{
    gpu::{self, Charge, Gpu, Uuid},
    mutex::{Mutex, survive_fork},
};

pub static PROCESS: Mutex<Process> = Mutex::new(Process {
    gpus: None,
    held: Held::NOTHING,
});
survive_fork!(PROCESS, Process::after_fork);

/// A GPU of which the container has a share, as its position in [`Process::gpus`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct GpuId(usize);

pub struct Process {
    /// `None` until they are first needed.
    gpus: Option<Vec<Gpu>>,
    pub held: Held,
}

pub struct Held {
    pub contexts: Vec<Context>,
    pub blocks: BTreeMap<BlockId, Block>,
    pub pools: BTreeMap<PoolId, Pool>,
    /// The pools that the shim is asking NVIDIA's library about, once for each thread that asks.
    pub pools_in_calls: Vec<PoolId>,
    pub virtual_memory: VirtualMemory,
}

pub struct Context {
    pub handle: Handle,
    pub gpu: GpuId,
    pub is_primary: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockId {
    Linear(Address),
    Array(Handle),
}

#[derive(Clone, Copy)]
pub struct Block {
    pub gpu: GpuId,
    pub size: u64,
    pub owner: Owner,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    /// The block ends with this context.
    Context(Handle),
    /// The pool is charged, and not the block.
    Pool(Handle),
    /// Its pool was destroyed while it was in use.
    DestroyedPool,
}

/// Memory that NVIDIA's library keeps after it is freed, to hand it out again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolId {
    Pool(Handle),
    /// What the allocations of graphs on this device draw from.
    Graphs(Device),
}

pub struct Pool {
    pub gpu: GpuId,
    pub charged: u64,
    /// The sum of its blocks.
    pub in_use: u64,
}

/// Memory from `cuMemCreate`, which lasts until its last handle is released and its last mapping is
/// gone.
pub struct VirtualMemory {
    pub last_id: u64,
    pub allocations: BTreeMap<u64, Allocation>,
    /// The ID behind each handle. NVIDIA's library may use a handle's value again, so it cannot be
    /// the ID itself.
    pub handles: BTreeMap<Handle, u64>,
    pub mappings: BTreeMap<Address, Mapping>,
}

pub struct Allocation {
    pub gpu: GpuId,
    pub size: u64,
    pub handles: u64,
    pub mappings: u64,
}

#[derive(Clone, Copy)]
pub struct Mapping {
    pub id: u64,
    pub size: u64,
}

impl Held {
    const NOTHING: Self = Self {
        contexts: Vec::new(),
        blocks: BTreeMap::new(),
        pools: BTreeMap::new(),
        pools_in_calls: Vec::new(),
        virtual_memory: VirtualMemory {
            last_id: 0,
            allocations: BTreeMap::new(),
            handles: BTreeMap::new(),
            mappings: BTreeMap::new(),
        },
    };
}

impl Process {
    pub fn gpu(&mut self, id: GpuId) -> &mut Gpu {
        &mut self.gpus.get_or_insert_default()[id.0]
    }

    /// See [`Gpu::shortfall`].
    pub fn take_shortfall(&mut self) -> Option<(GpuId, u64)> {
        let mut gpus = self.gpus.iter_mut().flatten().enumerate();
        gpus.find_map(|(position, gpu)| Some((GpuId(position), gpu.shortfall.take()?)))
    }

    /// Returns the GPU that was short, and how many refusals its share has had.
    pub fn record_refusal(&mut self) -> Option<(GpuId, u64)> {
        let mut gpus = self.gpus.iter_mut().flatten().enumerate();
        gpus.find_map(|(position, gpu)| Some((GpuId(position), gpu.record_refusal()?)))
    }

    /// Records a block that has been charged.
    pub fn add_block(&mut self, id: BlockId, block: Block) {
        // An address that is handed out again was freed in some way that the shim did not see.
        if let Some(earlier) = self.held.blocks.insert(id, block) {
            self.refund_block(earlier);
        }
    }

    pub fn refund_block(&mut self, block: Block) {
        match block.owner {
            Owner::Pool(handle) => {
                if let Some(pool) = self.held.pools.get_mut(&PoolId::Pool(handle)) {
                    pool.in_use = pool.in_use.saturating_sub(block.size);
                }
            }
            Owner::Context(_) | Owner::DestroyedPool => {
                self.gpu(block.gpu).refund(Charge::Bytes(block.size))
            }
        }
    }

    fn after_fork(&mut self) {
        self.gpus.iter_mut().flatten().for_each(Gpu::forget_charges);
        // Freeing the records would only copy the parent's pages.
        core::mem::forget(core::mem::replace(&mut self.held, Held::NOTHING));
    }
}

const UNKNOWN: usize = usize::MAX;
const NO_SHARE: usize = usize::MAX - 1;
/// The GPU's position for each device ordinal, so that an allocation need not ask for the UUID.
static POSITIONS: [AtomicUsize; 64] = [const { AtomicUsize::new(UNKNOWN) }; 64];

/// `None` for a device that the container has whole, and for one that does not exist.
pub fn gpu_of(device: Device) -> Option<GpuId> {
    let known = POSITIONS.get(usize::try_from(device).ok()?)?;
    let mut position = known.load(Acquire);
    if position == UNKNOWN {
        let uuid = Uuid(u128::from_be_bytes(api::device_uuid(device)?));
        let loaded = PROCESS
            .with(|process| process.gpus.is_none())
            .then(gpu::load);
        position = PROCESS.with(|process| {
            let gpus = process
                .gpus
                .get_or_insert_with(|| loaded.unwrap_or_default());
            gpus.iter()
                .position(|gpu| gpu.uuid == uuid)
                .unwrap_or(NO_SHARE)
        });
        known.store(position, Release);
    }
    (position != NO_SHARE).then_some(GpuId(position))
}
