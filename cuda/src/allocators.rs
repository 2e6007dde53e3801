//! Allocates GPU memory with each of CUDA's allocating functions, so that a test can check that a
//! limit covers all of them.

use std::ffi::c_uint;

use serde::{Deserialize, Serialize};

use crate::{
    context::{Block, Context},
    error::Error,
    library::{Address, AllocationNode, ArrayShape, Handle, Properties},
};

const PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const FORMAT_FLOAT: u32 = 0x20;
const CAPTURE_MODE_GLOBAL: c_uint = 0;
/// Pitched blocks and arrays get rows of this many bytes: 16,384 elements of four floats.
const ROW_SIZE: usize = 256 << 10;
const ELEMENT_SIZE: usize = 16;
const DEFAULT_STREAM: Handle = 0;

/// A way to allocate GPU memory. [`AllocationMethod::function`] names the function behind each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AllocationMethod {
    Plain,
    Pitched,
    Managed,
    Virtual,
    DefaultPool,
    OwnPool,
    Array,
    MipmappedArray,
    GraphNode,
    CapturedGraph,
}

impl AllocationMethod {
    pub const ALL: [Self; 10] = [
        Self::Plain,
        Self::Pitched,
        Self::Managed,
        Self::Virtual,
        Self::DefaultPool,
        Self::OwnPool,
        Self::Array,
        Self::MipmappedArray,
        Self::GraphNode,
        Self::CapturedGraph,
    ];

    /// The function of CUDA that allocates in this way.
    pub fn function(self) -> &'static str {
        match self {
            Self::Plain => "cuMemAlloc",
            Self::Pitched => "cuMemAllocPitch",
            Self::Managed => "cuMemAllocManaged",
            Self::Virtual => "cuMemCreate",
            Self::DefaultPool => "cuMemAllocAsync",
            Self::OwnPool => "cuMemAllocFromPoolAsync",
            Self::Array => "cuArray3DCreate",
            Self::MipmappedArray => "cuMipmappedArrayCreate",
            Self::GraphNode => "cuGraphAddMemAllocNode",
            Self::CapturedGraph => "cuMemAllocAsync in a capture",
        }
    }
}

/// Memory that [`Context::release`] gives back.
pub enum Allocation {
    Block(Address),
    Mapped {
        address: Address,
        size: usize,
    },
    FromPool {
        address: Address,
        own_pool: Option<Handle>,
    },
    Array(Handle),
    MipmappedArray(Handle),
    FromGraph {
        address: Address,
        graph: Handle,
        executable: Handle,
    },
}

fn array_shape(size: usize) -> ArrayShape {
    ArrayShape {
        sides: [ROW_SIZE / ELEMENT_SIZE, size / ROW_SIZE, 0],
        format: FORMAT_FLOAT,
        channels: 4,
        flags: 0,
    }
}

impl Context {
    fn properties(&self) -> Properties {
        Properties {
            kind: PINNED,
            handle_kinds: 0,
            location_kind: LOCATION_DEVICE,
            device: self.device,
            rest: [0; 9],
        }
    }

    /// Allocates `size` bytes, which has to be a multiple of 2 MiB and at most 4 GiB.
    pub fn allocate_by(&self, method: AllocationMethod, size: usize) -> Result<Allocation, Error> {
        match method {
            AllocationMethod::Plain => self.filled(self.allocate(size)?),
            AllocationMethod::Managed => self.filled(self.allocate_managed(size)?),
            AllocationMethod::Pitched => self.allocate_pitched(size),
            AllocationMethod::Virtual => self.allocate_mapped(size),
            AllocationMethod::DefaultPool => self.allocate_from_default_pool(size),
            AllocationMethod::OwnPool => self.allocate_from_own_pool(size),
            AllocationMethod::Array => self.allocate_array(size),
            AllocationMethod::MipmappedArray => self.allocate_mipmapped_array(size),
            AllocationMethod::GraphNode => self.allocate_from_graph_node(size),
            AllocationMethod::CapturedGraph => self.allocate_from_capture(size),
        }
    }

    /// Managed memory comes to the GPU only when the GPU writes to it.
    fn filled(&self, block: Block) -> Result<Allocation, Error> {
        self.fill(block)?;
        Ok(Allocation::Block(block.address))
    }

    fn allocate_pitched(&self, size: usize) -> Result<Allocation, Error> {
        let mut address = 0;
        let mut pitch = 0;
        let rows = size / ROW_SIZE;
        self.library
            .cuMemAllocPitch_v2(&mut address, &mut pitch, ROW_SIZE, rows, 4)?;
        Ok(Allocation::Block(address))
    }

    fn allocate_array(&self, size: usize) -> Result<Allocation, Error> {
        let mut array = 0;
        self.library
            .cuArray3DCreate_v2(&mut array, &array_shape(size))?;
        Ok(Allocation::Array(array))
    }

    fn allocate_mipmapped_array(&self, size: usize) -> Result<Allocation, Error> {
        let mut array = 0;
        self.library
            .cuMipmappedArrayCreate(&mut array, &array_shape(size), 1)?;
        Ok(Allocation::MipmappedArray(array))
    }

    fn allocate_from_default_pool(&self, size: usize) -> Result<Allocation, Error> {
        let mut address = 0;
        self.library
            .cuMemAllocAsync(&mut address, size, DEFAULT_STREAM)?;
        Ok(Allocation::FromPool {
            address,
            own_pool: None,
        })
    }

    /// The handle is released at once, so only the mapping keeps the memory.
    fn allocate_mapped(&self, size: usize) -> Result<Allocation, Error> {
        let mut handle = 0;
        let mut address = 0;
        self.library
            .cuMemCreate(&mut handle, size, &self.properties(), 0)?;
        self.library
            .cuMemAddressReserve(&mut address, size, 0, 0, 0)?;
        self.library.cuMemMap(address, size, 0, handle, 0)?;
        self.library.cuMemRelease(handle)?;
        Ok(Allocation::Mapped { address, size })
    }

    fn allocate_from_own_pool(&self, size: usize) -> Result<Allocation, Error> {
        let mut pool = 0;
        let mut address = 0;
        self.library
            .cuMemPoolCreate(&mut pool, &self.properties())?;
        let result = self
            .library
            .cuMemAllocFromPoolAsync(&mut address, size, pool, DEFAULT_STREAM);
        if let Err(error) = result {
            self.library.cuMemPoolDestroy(pool)?;
            return Err(error);
        }
        Ok(Allocation::FromPool {
            address,
            own_pool: Some(pool),
        })
    }

    fn allocate_from_graph_node(&self, size: usize) -> Result<Allocation, Error> {
        let mut node = AllocationNode {
            properties: self.properties(),
            access: [0; 2],
            size,
            address: 0,
        };
        let mut graph = 0;
        self.library.cuGraphCreate(&mut graph, 0)?;
        self.library
            .cuGraphAddMemAllocNode(&mut 0, graph, 0, 0, &mut node)?;
        self.launch(graph, node.address)
    }

    fn allocate_from_capture(&self, size: usize) -> Result<Allocation, Error> {
        let mut stream = 0;
        let mut address = 0;
        let mut graph = 0;
        self.library.cuStreamCreate(&mut stream, 0)?;
        self.library
            .cuStreamBeginCapture_v2(stream, CAPTURE_MODE_GLOBAL)?;
        let result = self.library.cuMemAllocAsync(&mut address, size, stream);
        self.library.cuStreamEndCapture(stream, &mut graph)?;
        self.library.cuStreamDestroy_v2(stream)?;
        // The capture has to end even if the allocation has failed.
        result?;
        self.launch(graph, address)
    }

    fn launch(&self, graph: Handle, address: Address) -> Result<Allocation, Error> {
        let mut executable = 0;
        self.library
            .cuGraphInstantiateWithFlags(&mut executable, graph, 0)?;
        self.library.cuGraphLaunch(executable, DEFAULT_STREAM)?;
        self.synchronize()?;
        Ok(Allocation::FromGraph {
            address,
            graph,
            executable,
        })
    }

    pub fn release(&self, held: Allocation) -> Result<(), Error> {
        match held {
            Allocation::Block(address) => self.library.cuMemFree_v2(address),
            Allocation::Array(array) => self.library.cuArrayDestroy(array),
            Allocation::MipmappedArray(array) => self.library.cuMipmappedArrayDestroy(array),
            Allocation::Mapped { address, size } => {
                self.library.cuMemUnmap(address, size)?;
                self.library.cuMemAddressFree(address, size)
            }
            Allocation::FromPool { address, own_pool } => {
                self.library.cuMemFreeAsync(address, DEFAULT_STREAM)?;
                self.synchronize()?;
                match own_pool {
                    Some(pool) => self.library.cuMemPoolDestroy(pool),
                    None => Ok(()),
                }
            }
            Allocation::FromGraph {
                address,
                graph,
                executable,
            } => {
                self.library.cuMemFree_v2(address)?;
                self.library.cuGraphExecDestroy(executable)?;
                self.library.cuGraphDestroy(graph)?;
                self.library.cuDeviceGraphMemTrim(self.device)
            }
        }
    }
}
