//! Counts CUDA arrays against the share. CUDA does not report an array's padding, so only its
//! elements are charged. The padding is counted when Tranche's driver next measures the process.

use super::{
    api::{Array2d, Array3d, Handle},
    blocks::{self, Allocated},
    process::BlockId,
};
use crate::wrap::{Pointer, Status};

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;

/// `format` is a `CUarray_format`. One that is not listed counts as the smallest, so that an array
/// is never refused wrongly.
fn bits_per_element(format: u32, channels: u32) -> u64 {
    let channels = u64::from(channels);
    match format {
        // Integers and normalised integers of 8 bits.
        0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 8 * channels,
        // Integers, normalised integers and floats of 16 bits.
        0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 16 * channels,
        // Integers of 32 bits, and floats.
        0x03 | 0x0a | 0x20 => 32 * channels,
        // Compressed blocks, other than BC1 and BC4.
        0x93..=0x96 | 0x99..=0x9e => 8,
        _ => 4,
    }
}

fn size(shape: Array3d<u64>, levels: u32) -> u64 {
    // These two get their memory from `cuMemCreate`.
    if shape.flags & (SPARSE | DEFERRED_MAPPING) != 0 {
        return 0;
    }
    let depth_counts_layers = shape.flags & (LAYERED | CUBEMAP) != 0;
    let elements_of = |level: u32| {
        let depth = if depth_counts_layers {
            shape.depth
        } else {
            shape.depth >> level
        };
        let sides = [shape.width >> level, shape.height >> level, depth];
        sides
            .into_iter()
            .fold(1, |product: u64, side| product.saturating_mul(side.max(1)))
    };
    let elements = (0..levels.clamp(1, u64::BITS))
        .map(elements_of)
        .fold(0, u64::saturating_add);
    elements.saturating_mul(bits_per_element(shape.format, shape.channels)) / 8
}

fn allocate(
    array: Pointer<Handle>,
    shape: Option<Array3d<u64>>,
    levels: u32,
    real: impl Fn() -> Status,
) -> Status {
    let size = shape.map_or(0, |shape| size(shape, levels));
    blocks::allocate_in_context(size, real, || {
        Some(Allocated {
            id: BlockId::Array(array.get()?),
            size,
        })
    })
}

pub fn create_2d<Size: Copy + Into<u64>>(
    array: Pointer<Handle>,
    shape: Pointer<Array2d<Size>>,
    real: impl Fn() -> Status,
) -> Status {
    let widen = |Array2d {
                     width,
                     height,
                     format,
                     channels,
                 }: Array2d<Size>| Array3d {
        width: width.into(),
        height: height.into(),
        depth: 0,
        format,
        channels,
        flags: 0,
    };
    allocate(array, shape.get().map(widen), 1, real)
}

pub fn create<Size: Copy + Into<u64>>(
    array: Pointer<Handle>,
    shape: Pointer<Array3d<Size>>,
    levels: u32,
    real: impl Fn() -> Status,
) -> Status {
    let widen = |Array3d {
                     width,
                     height,
                     depth,
                     format,
                     channels,
                     flags,
                 }: Array3d<Size>| Array3d {
        width: width.into(),
        height: height.into(),
        depth: depth.into(),
        format,
        channels,
        flags,
    };
    allocate(array, shape.get().map(widen), levels, real)
}

pub fn destroy(array: Handle, real: impl FnOnce() -> Status) -> Status {
    blocks::free_block(BlockId::Array(array), real)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_array_is_as_large_as_the_elements_of_all_its_levels() {
        let floats = Array3d {
            width: 4,
            height: 4,
            depth: 4,
            format: 0x20,
            channels: 2,
            flags: 0,
        };
        assert_eq!(size(floats, 1), 64 * 8);
        assert_eq!(size(floats, 3), (64 + 8 + 1) * 8);
        let layered = Array3d {
            flags: LAYERED,
            ..floats
        };
        assert_eq!(size(layered, 2), (64 + 16) * 8);
        let one_row = Array3d {
            height: 0,
            depth: 0,
            ..floats
        };
        assert_eq!(size(one_row, 1), 4 * 8);
        let sparse = Array3d {
            flags: SPARSE,
            ..floats
        };
        assert_eq!(size(sparse, 1), 0);
        let too_large = Array3d {
            width: u64::MAX,
            ..floats
        };
        assert_eq!(size(too_large, u32::MAX), u64::MAX / 8);
    }
}
