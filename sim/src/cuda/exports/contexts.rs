//! CUDA's functions for contexts and streams.

use super::arguments::{Unused, write_optional, write_out};
use crate::{
    cuda::{
        driver::{CONTEXT_STACK, current_context, wait_for_work, with_driver},
        records::{Handle, Ordinal},
    },
    ffi::exports,
    wire::{
        Code,
        cuda_error::{INVALID_CONTEXT, INVALID_VALUE},
    },
};

fn create_context(out: Option<&mut Handle>, device: Ordinal) -> Result<(), Code> {
    let out = out.ok_or(INVALID_VALUE)?;
    *out = with_driver(|driver| driver.create_context(device))?;
    CONTEXT_STACK.with_borrow_mut(|stack| stack.push(*out));
    Ok(())
}

exports!(
    fn cuDevicePrimaryCtxRetain(out: Option<&mut Handle>, device: Ordinal) -> Result<(), Code> {
        let context = with_driver(|driver| driver.retain_primary(device))?;
        write_out(out, context)
    }

    fn cuDevicePrimaryCtxRelease_v2(device: Ordinal) -> Result<(), Code> {
        with_driver(|driver| driver.release_primary(device))
    }

    fn cuDevicePrimaryCtxReset_v2(device: Ordinal) -> Result<(), Code> {
        with_driver(|driver| driver.reset_primary(device))
    }

    fn cuDevicePrimaryCtxGetState(
        device: Ordinal,
        flags: Option<&mut u32>,
        active: Option<&mut i32>,
    ) -> Result<(), Code> {
        let context = with_driver(|driver| Ok(driver.primary_context(device)))?;
        write_out(flags, 0)?;
        write_out(active, context.is_some().into())
    }

    fn cuCtxCreate_v2(out: Option<&mut Handle>, _flags: u32, device: Ordinal) -> Result<(), Code> {
        create_context(out, device)
    }

    fn cuCtxCreate_v3(
        out: Option<&mut Handle>,
        _affinities: Unused,
        _count: i32,
        _flags: u32,
        device: Ordinal,
    ) -> Result<(), Code> {
        create_context(out, device)
    }

    fn cuCtxCreate_v4(
        out: Option<&mut Handle>,
        _parameters: Unused,
        _flags: u32,
        device: Ordinal,
    ) -> Result<(), Code> {
        create_context(out, device)
    }

    fn cuCtxDestroy_v2(context: Handle) -> Result<(), Code> {
        CONTEXT_STACK.with_borrow_mut(|stack| stack.pop_if(|current| *current == context));
        with_driver(|driver| driver.destroy_context(context))
    }

    fn cuCtxSetCurrent(context: Handle) -> Result<(), Code> {
        CONTEXT_STACK.with_borrow_mut(|stack| {
            stack.pop();
            if context != 0 {
                stack.push(context);
            }
        });
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.device_of(context))?;
        CONTEXT_STACK.with_borrow_mut(|stack| stack.push(context));
        Ok(())
    }

    fn cuCtxPopCurrent_v2(out: Option<&mut Handle>) -> Result<(), Code> {
        let popped = CONTEXT_STACK
            .with_borrow_mut(Vec::pop)
            .ok_or(INVALID_CONTEXT)?;
        write_optional(out, popped);
        Ok(())
    }

    fn cuCtxGetCurrent(out: Option<&mut Handle>) -> Result<(), Code> {
        write_out(out, current_context())
    }

    fn cuCtxGetDevice(out: Option<&mut Ordinal>) -> Result<(), Code> {
        let device = with_driver(|driver| driver.current_device())?;
        write_out(out, device)
    }

    // As in real CUDA, this invalidates every graph capture that is in progress.
    fn cuCtxSynchronize() -> Result<(), Code> {
        wait_for_work()?;
        with_driver(|driver| {
            driver.memory.captures.clear();
            driver.synchronize()
        })
    }

    fn cuStreamCreate(out: Option<&mut Handle>, _flags: u32) -> Result<(), Code> {
        with_driver(|driver| {
            driver.current_device()?;
            let stream = driver.new_handle();
            driver.streams.insert(stream, current_context());
            write_out(out, stream)
        })
    }

    fn cuStreamDestroy_v2(stream: Handle) -> Result<(), Code> {
        with_driver(|driver| driver.streams.remove(&stream).ok_or(INVALID_VALUE))?;
        Ok(())
    }

    fn cuStreamGetCtx(stream: Handle, out: Option<&mut Handle>) -> Result<(), Code> {
        let context = with_driver(|driver| Ok(driver.context_of(stream)))?;
        write_out(out, context)
    }

    fn cuStreamSynchronize(_stream: Handle) -> Result<(), Code> {
        wait_for_work()?;
        with_driver(|driver| driver.synchronize())
    }

    fn cuStreamSynchronize_ptsz(_stream: Handle) -> Result<(), Code> {
        wait_for_work()?;
        with_driver(|driver| driver.synchronize())
    }
);
