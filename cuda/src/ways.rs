//! Each way in which a program can take a GPU's memory, for checking that a limit covers it. This
//! is internal.

use std::ffi::{c_int, c_uint, c_void};

use serde::{Deserialize, Serialize};

use crate::{Block, Context, Error, call};

const PINNED: u32 = 1;
const LOCATION_DEVICE: u32 = 1;
const FORMAT_FLOAT: u32 = 0x20;
const CAPTURE_MODE_GLOBAL: c_uint = 0;
/// Pitched blocks and arrays get rows of this many bytes: 16,384 elements of four floats.
const ROW_SIZE: usize = 256 << 10;
const ELEMENT_SIZE: usize = 16;
const DEFAULT_STREAM: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Way {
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

impl Way {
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
pub enum Held {
    Block(u64),
    Mapped {
        address: u64,
        size: usize,
    },
    FromPool {
        address: u64,
        own_pool: Option<u64>,
    },
    Array(u64),
    MipmappedArray(u64),
    FromGraph {
        address: u64,
        graph: u64,
        executable: u64,
    },
}

/// `CUmemPoolProps`, which starts as `CUmemAllocationProp` does and is longer.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_kinds: u32,
    location_kind: u32,
    device: c_int,
    rest: [u64; 9],
}

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
struct AllocationNode {
    properties: Properties,
    access: [u64; 2],
    size: usize,
    address: u64,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
struct Shape {
    sides: [usize; 3],
    format: u32,
    channels: u32,
    flags: u32,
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

    /// `size` is a multiple of 2 MiB, up to 4 GiB.
    #[doc(hidden)]
    pub fn hold(&self, way: Way, size: usize) -> Result<Held, Error> {
        let rows = size / ROW_SIZE;
        let shape = Shape {
            sides: [ROW_SIZE / ELEMENT_SIZE, rows, 0],
            format: FORMAT_FLOAT,
            channels: 4,
            flags: 0,
        };
        let written = |block: Block| self.fill(block).map(|()| Held::Block(block.address));
        let mut out = 0;
        match way {
            Way::Plain => self.allocate(size).and_then(written),
            Way::Managed => self.allocate_managed(size).and_then(written),
            Way::Pitched => {
                call!(self.library, cuMemAllocPitch_v2(
                    &mut out => *mut u64, &mut 0 => *mut usize, ROW_SIZE => usize, rows => usize, 4 => c_uint
                ))?;
                Ok(Held::Block(out))
            }
            Way::Virtual => self.hold_mapped(size),
            Way::DefaultPool => {
                call!(self.library, cuMemAllocAsync(&mut out => *mut u64, size => usize, DEFAULT_STREAM => u64))?;
                Ok(Held::FromPool {
                    address: out,
                    own_pool: None,
                })
            }
            Way::OwnPool => self.hold_from_own_pool(size),
            Way::Array => {
                call!(self.library, cuArray3DCreate_v2(&mut out => *mut u64, &shape => *const Shape))?;
                Ok(Held::Array(out))
            }
            Way::MipmappedArray => {
                call!(self.library, cuMipmappedArrayCreate(&mut out => *mut u64, &shape => *const Shape, 1 => c_uint))?;
                Ok(Held::MipmappedArray(out))
            }
            Way::GraphNode => self.hold_from_graph_node(size),
            Way::CapturedGraph => self.hold_from_capture(size),
        }
    }

    /// The handle is released at once, so only the mapping keeps the memory.
    fn hold_mapped(&self, size: usize) -> Result<Held, Error> {
        let (mut handle, mut address) = (0, 0);
        call!(self.library, cuMemCreate(
            &mut handle => *mut u64, size => usize, &self.properties() => *const Properties, 0 => u64
        ))?;
        call!(self.library, cuMemAddressReserve(&mut address => *mut u64, size => usize, 0 => usize, 0 => u64, 0 => u64))?;
        call!(self.library, cuMemMap(address => u64, size => usize, 0 => usize, handle => u64, 0 => u64))?;
        call!(self.library, cuMemRelease(handle => u64))?;
        Ok(Held::Mapped { address, size })
    }

    fn hold_from_own_pool(&self, size: usize) -> Result<Held, Error> {
        let (mut pool, mut address) = (0, 0);
        call!(self.library, cuMemPoolCreate(&mut pool => *mut u64, &self.properties() => *const Properties))?;
        let result = call!(self.library, cuMemAllocFromPoolAsync(
            &mut address => *mut u64, size => usize, pool => u64, DEFAULT_STREAM => u64
        ));
        if result.is_err() {
            call!(self.library, cuMemPoolDestroy(pool => u64))?;
        }
        result.map(|()| Held::FromPool {
            address,
            own_pool: Some(pool),
        })
    }

    fn hold_from_graph_node(&self, size: usize) -> Result<Held, Error> {
        let mut node = AllocationNode {
            properties: self.properties(),
            access: [0; 2],
            size,
            address: 0,
        };
        let mut graph = 0;
        call!(self.library, cuGraphCreate(&mut graph => *mut u64, 0 => c_uint))?;
        call!(self.library, cuGraphAddMemAllocNode(
            &mut 0 => *mut u64, graph => u64, 0 => usize, 0 => usize, &mut node => *mut AllocationNode
        ))?;
        self.launch(graph, node.address)
    }

    fn hold_from_capture(&self, size: usize) -> Result<Held, Error> {
        let (mut stream, mut address, mut graph) = (0, 0, 0);
        call!(self.library, cuStreamCreate(&mut stream => *mut u64, 0 => c_uint))?;
        call!(self.library, cuStreamBeginCapture_v2(stream => u64, CAPTURE_MODE_GLOBAL => c_uint))?;
        let result = call!(self.library, cuMemAllocAsync(&mut address => *mut u64, size => usize, stream => u64));
        call!(self.library, cuStreamEndCapture(stream => u64, &mut graph => *mut u64))?;
        call!(self.library, cuStreamDestroy_v2(stream => u64))?;
        result.and_then(|()| self.launch(graph, address))
    }

    fn launch(&self, graph: u64, address: u64) -> Result<Held, Error> {
        let mut executable = 0;
        call!(self.library, cuGraphInstantiateWithFlags(&mut executable => *mut u64, graph => u64, 0 => u64))?;
        call!(self.library, cuGraphLaunch(executable => u64, DEFAULT_STREAM => u64))?;
        self.synchronize().map(|()| Held::FromGraph {
            address,
            graph,
            executable,
        })
    }

    #[doc(hidden)]
    pub fn release(&self, held: Held) -> Result<(), Error> {
        match held {
            Held::Block(address) => call!(self.library, cuMemFree_v2(address => u64)),
            Held::Array(array) => call!(self.library, cuArrayDestroy(array => u64)),
            Held::MipmappedArray(array) => {
                call!(self.library, cuMipmappedArrayDestroy(array => u64))
            }
            Held::Mapped { address, size } => {
                call!(self.library, cuMemUnmap(address => u64, size => usize))?;
                call!(self.library, cuMemAddressFree(address => u64, size => usize))
            }
            Held::FromPool { address, own_pool } => {
                call!(self.library, cuMemFreeAsync(address => u64, DEFAULT_STREAM => u64))?;
                self.synchronize()?;
                own_pool.map_or(
                    Ok(()),
                    |pool| call!(self.library, cuMemPoolDestroy(pool => u64)),
                )
            }
            Held::FromGraph {
                address,
                graph,
                executable,
            } => {
                call!(self.library, cuMemFree_v2(address => u64))?;
                call!(self.library, cuGraphExecDestroy(executable => u64))?;
                call!(self.library, cuGraphDestroy(graph => u64))?;
                call!(self.library, cuDeviceGraphMemTrim(self.device => c_int))
            }
        }
    }
}
