//! CUDA's functions that create and destroy arrays.

use tranche_api::units::Bytes;

use crate::{
    cuda::{driver::with_driver, records::Handle},
    ffi::exports,
    wire::{Code, cuda_error::INVALID_VALUE},
};

// An array with one of these flags gets its memory from `cuMemCreate`.
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;

/// `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
struct Array2d {
    width: u64,
    height: u64,
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
struct Array3d {
    sides: [u64; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

impl Array3d {
    /// The size of all its mipmap levels together.
    fn size(&self, levels: u32) -> Bytes {
        if self.flags & (SPARSE | DEFERRED_MAPPING) != 0 {
            return Bytes(0);
        }
        (0..levels.min(32))
            .map(|level| self.level_size(level))
            .sum()
    }

    /// Each level has sides half as long as those of the level before it.
    fn level_size(&self, level: u32) -> Bytes {
        let element_size = channel_size(self.format) * u64::from(self.channels);
        let sides = self.sides.iter().map(|side| (side >> level).max(1));
        Bytes(sides.fold(element_size, u64::saturating_mul))
    }
}

/// The bytes in one channel of a `CUarray_format`.
fn channel_size(format: u32) -> u64 {
    match format {
        // Integers of 8 bits.
        0x01 | 0x08 => 1,
        // Integers and floats of 16 bits.
        0x02 | 0x09 | 0x10 => 2,
        _ => 4,
    }
}

fn create_array(
    out: Option<&mut Handle>,
    shape: Option<&Array3d>,
    levels: u32,
) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    let size = shape.ok_or(INVALID_VALUE)?.size(levels);
    *out = with_driver(|driver| {
        let handle = driver.new_handle();
        driver.allocate(handle, size)
    })?;
    Ok(())
}

exports!(
    fn cuArrayCreate_v2(out: Option<&mut Handle>, shape: Option<&Array2d>) -> Result<(), Code> {
        let shape = shape.ok_or(INVALID_VALUE)?;
        let shape_3d = Array3d {
            sides: [shape.width, shape.height, 0],
            format: shape.format,
            channels: shape.channels,
            flags: 0,
        };
        create_array(out, Some(&shape_3d), 1)
    }

    fn cuArray3DCreate_v2(out: Option<&mut Handle>, shape: Option<&Array3d>) -> Result<(), Code> {
        create_array(out, shape, 1)
    }

    fn cuMipmappedArrayCreate(
        out: Option<&mut Handle>,
        shape: Option<&Array3d>,
        levels: u32,
    ) -> Result<(), Code> {
        create_array(out, shape, levels)
    }

    fn cuArrayDestroy(array: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free(array))
    }

    fn cuMipmappedArrayDestroy(array: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.free(array))
    }
);
