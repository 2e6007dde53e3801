//! CUDA's functions that build, capture and launch graphs. Nodes run in the order in which they
//! were added, and each kernel takes memory in the executable graph.

use std::time::Duration;

use tranche_api::units::Bytes;

use super::arguments::{Properties, Unused, write_out};
use crate::{
    cuda::{
        driver::with_driver,
        records::{Address, GraphNode, Handle, Ordinal},
    },
    ffi::exports,
    wire::{Code, cuda_error::INVALID_VALUE},
};

// Values of `CUgraphMem_attribute`.
const GRAPH_USED: u32 = 0;
const GRAPH_RESERVED: u32 = 2;

/// This is far more than a real kernel takes, so that a test needs few of them.
const KERNEL_SIZE: Bytes = Bytes::mib(2);

/// A value of `CUgraphNodeType`.
const NODE_TYPE_MEM_ALLOC: u32 = 10;

/// `CUDA_MEM_ALLOC_NODE_PARAMS`.
#[repr(C)]
struct AllocationNode {
    properties: Properties,
    unused: [u64; 11],
    size: u64,
    address: Address,
}

/// `CUgraphNodeParams`. It holds an allocation only if its kind says so.
#[repr(C)]
struct NodeParameters {
    kind: u32,
    reserved: [u32; 3],
    allocation: AllocationNode,
}

fn add_allocation_node(
    out: Option<&mut Handle>,
    graph: Handle,
    node: Option<&mut AllocationNode>,
) -> Result<(), Code> {
    let node = node.ok_or(INVALID_VALUE)?;
    let device = node.properties.device().ok_or(INVALID_VALUE)?;
    let size = Bytes(node.size);
    with_driver(|driver| {
        node.address = driver.new_address(size);
        driver.add_node(
            graph,
            GraphNode::Allocate {
                device,
                address: node.address,
                size,
            },
        )?;
        write_out(out, driver.new_handle())
    })
}

fn add_node(
    out: Option<&mut Handle>,
    graph: Handle,
    node: Option<&mut NodeParameters>,
) -> Result<(), Code> {
    let node = node.ok_or(INVALID_VALUE)?;
    if node.kind == NODE_TYPE_MEM_ALLOC {
        return add_allocation_node(out, graph, Some(&mut node.allocation));
    }
    with_driver(|driver| write_out(out, driver.new_handle()))
}

fn destroy_graph(graph: Handle) -> Result<(), Code> {
    with_driver(|driver| driver.memory.graphs.remove(&graph).ok_or(INVALID_VALUE))?;
    Ok(())
}

exports!(
    fn cuGraphCreate(out: Option<&mut Handle>, _flags: u32) -> Result<(), Code> {
        let graph = with_driver(|driver| Ok(driver.create_graph(Vec::new())))?;
        write_out(out, graph)
    }

    fn cuGraphDestroy(graph: Handle) -> Result<(), Code> {
        destroy_graph(graph)
    }

    fn cuGraphExecDestroy(graph: Handle) -> Result<(), Code> {
        destroy_graph(graph)?;
        with_driver(|driver| driver.free(graph))
    }

    fn cuGraphAddKernelNode_v2(
        out: Option<&mut Handle>,
        graph: Handle,
        _after: Unused,
        _count: u64,
        _parameters: Unused,
    ) -> Result<(), Code> {
        with_driver(|driver| {
            driver.add_node(graph, GraphNode::Kernel(Duration::ZERO))?;
            write_out(out, driver.new_handle())
        })
    }

    fn cuGraphUpload(graph: Handle, _stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.upload(graph))
    }

    fn cuGraphUpload_ptsz(graph: Handle, _stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.upload(graph))
    }

    fn cuGraphLaunch(graph: Handle, _stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.launch(graph))
    }

    fn cuGraphLaunch_ptsz(graph: Handle, _stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.launch(graph))
    }

    fn cuGraphAddMemAllocNode(
        out: Option<&mut Handle>,
        graph: Handle,
        _after: Unused,
        _count: u64,
        node: Option<&mut AllocationNode>,
    ) -> Result<(), Code> {
        add_allocation_node(out, graph, node)
    }

    fn cuGraphAddNode(
        out: Option<&mut Handle>,
        graph: Handle,
        _after: Unused,
        _count: u64,
        node: Option<&mut NodeParameters>,
    ) -> Result<(), Code> {
        add_node(out, graph, node)
    }

    fn cuGraphAddNode_v2(
        out: Option<&mut Handle>,
        graph: Handle,
        _after: Unused,
        _edges: Unused,
        _count: u64,
        node: Option<&mut NodeParameters>,
    ) -> Result<(), Code> {
        add_node(out, graph, node)
    }

    fn cuGraphAddMemFreeNode(
        out: Option<&mut Handle>,
        graph: Handle,
        _after: Unused,
        _count: u64,
        address: Address,
    ) -> Result<(), Code> {
        with_driver(|driver| {
            driver.add_node(graph, GraphNode::Free(address))?;
            write_out(out, driver.new_handle())
        })
    }

    fn cuGraphInstantiateWithFlags(
        out: Option<&mut Handle>,
        graph: Handle,
        _flags: u64,
    ) -> Result<(), Code> {
        with_driver(|driver| {
            let nodes = driver.graph(graph)?.clone();
            let kernels = nodes
                .iter()
                .filter(|node| matches!(node, GraphNode::Kernel(_)));
            let size = kernels.map(|_| KERNEL_SIZE).sum();
            let executable = driver.create_graph(nodes);
            write_out(out, driver.allocate(executable, size)?)
        })
    }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) -> Result<(), Code> {
        with_driver(|driver| {
            let graph = driver.create_graph(Vec::new());
            driver.memory.captures.insert(stream, graph);
            Ok(())
        })
    }

    fn cuStreamBeginRecaptureToGraph(
        stream: Handle,
        _mode: u32,
        graph: Handle,
        _callback: Unused,
        _data: Unused,
    ) -> Result<(), Code> {
        with_driver(|driver| {
            driver.graph(graph)?.clear();
            driver.memory.captures.insert(stream, graph);
            Ok(())
        })
    }

    fn cuStreamEndCapture(stream: Handle, out: Option<&mut Handle>) -> Result<(), Code> {
        let graph =
            with_driver(|driver| driver.memory.captures.remove(&stream).ok_or(INVALID_VALUE))?;
        write_out(out, graph)
    }

    fn cuStreamIsCapturing(stream: Handle, out: Option<&mut u32>) -> Result<(), Code> {
        let status = with_driver(|driver| Ok(driver.memory.captures.contains_key(&stream).into()))?;
        write_out(out, status)
    }

    fn cuDeviceGraphMemTrim(device: Ordinal) -> Result<(), Code> {
        with_driver(|driver| {
            let pool = driver.graph_pool(device)?;
            driver.trim(pool, Bytes(0))
        })
    }

    fn cuDeviceGetGraphMemAttribute(
        device: Ordinal,
        attribute: u32,
        out: Option<&mut u64>,
    ) -> Result<(), Code> {
        let pool = with_driver(|driver| {
            let pool = driver.graph_pool(device)?;
            driver.pool(pool).copied()
        })?;
        match attribute {
            GRAPH_USED => write_out(out, pool.used.0),
            GRAPH_RESERVED => write_out(out, pool.reserved.0),
            _ => Err(INVALID_VALUE),
        }
    }
);
