//! Notes each call that gives the GPU work and returns at once.
//!
//! Each export is a stub that saves the registers, notes the time and jumps on to NVIDIA's function.
//! So it knows nothing of the arguments, except that none is a floating-point number.

use super::api::{LIBRARY, MISSING_FUNCTION};
use crate::{
    activity,
    wrap::{RealFunction, Status},
};

extern "C" fn missing() -> Status {
    MISSING_FUNCTION
}

/// Returns the address to jump to.
extern "C" fn note_launch(real: &RealFunction) -> usize {
    activity::submit();
    real.address().unwrap_or(missing as *const () as usize)
}

/// A stub jumps here with its `RealFunction` in `r11`. Seven pushes leave the stack aligned.
#[cfg(target_arch = "x86_64")]
#[unsafe(naked)]
extern "C" fn note_and_jump() {
    core::arch::naked_asm!(
        "push rdi", "push rsi", "push rdx", "push rcx", "push r8", "push r9", "push r11",
        "mov rdi, r11",
        "call {note}",
        "pop r11", "pop r9", "pop r8", "pop rcx", "pop rdx", "pop rsi", "pop rdi",
        "jmp rax",
        note = sym note_launch,
    )
}

/// A stub jumps here with its `RealFunction` in `x9`.
#[cfg(target_arch = "aarch64")]
#[unsafe(naked)]
extern "C" fn note_and_jump() {
    core::arch::naked_asm!(
        "stp x29, x30, [sp, #-80]!",
        "stp x0, x1, [sp, #16]", "stp x2, x3, [sp, #32]",
        "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]",
        "mov x0, x9",
        "bl {note}",
        "mov x16, x0",
        "ldp x0, x1, [sp, #16]", "ldp x2, x3, [sp, #32]",
        "ldp x4, x5, [sp, #48]", "ldp x6, x7, [sp, #64]",
        "ldp x29, x30, [sp], #80",
        "br x16",
        note = sym note_launch,
    )
}

macro_rules! stubs {
    ($($name:ident)*) => {
        $(
            #[allow(non_snake_case)]
            mod $name {
                use super::{LIBRARY, RealFunction};
                pub static REAL: RealFunction =
                    RealFunction::new(LIBRARY, concat!(stringify!($name), "\0"));
            }

            #[allow(non_snake_case)]
            #[cfg_attr(shared_object, unsafe(no_mangle))]
            #[unsafe(naked)]
            extern "C" fn $name() {
                #[cfg(target_arch = "x86_64")]
                core::arch::naked_asm!(
                    "lea r11, [rip + {real}]", "jmp {next}",
                    real = sym $name::REAL, next = sym note_and_jump,
                );
                #[cfg(target_arch = "aarch64")]
                core::arch::naked_asm!(
                    "adrp x9, {real}", "add x9, x9, :lo12:{real}", "b {next}",
                    real = sym $name::REAL, next = sym note_and_jump,
                );
            }
        )*

        /// The address of the stub in place of NVIDIA's function, if there is one.
        pub fn wrapper_of(real: usize) -> Option<usize> {
            static STUBS: &[(&RealFunction, extern "C" fn())] = &[$((&$name::REAL, $name)),*];
            let found = STUBS.iter().find(|(function, _)| function.address() == Some(real));
            found.map(|(_, stub)| *stub as usize)
        }
    };
}

stubs! {
    cuLaunch cuLaunchCooperativeKernel cuLaunchCooperativeKernelMultiDevice
    cuLaunchCooperativeKernel_ptsz cuLaunchGrid cuLaunchGridAsync cuLaunchKernel cuLaunchKernelEx
    cuLaunchKernelEx_ptsz cuLaunchKernel_ptsz cuMemBatchDecompressAsync
    cuMemBatchDecompressAsync_ptsz cuMemDiscardAndPrefetchBatchAsync
    cuMemDiscardAndPrefetchBatchAsync_ptsz cuMemPrefetchAsync cuMemPrefetchAsync_ptsz
    cuMemPrefetchAsync_v2 cuMemPrefetchAsync_v2_ptsz cuMemPrefetchBatchAsync
    cuMemPrefetchBatchAsync_ptsz cuMemcpy3DBatchAsync cuMemcpy3DBatchAsync_ptsz
    cuMemcpy3DBatchAsync_v2 cuMemcpy3DBatchAsync_v2_ptsz cuMemcpy3DWithAttributesAsync
    cuMemcpy3DWithAttributesAsync_ptsz cuMemcpyBatchAsync cuMemcpyBatchAsync_ptsz
    cuMemcpyBatchAsync_v2 cuMemcpyBatchAsync_v2_ptsz cuMemcpyWithAttributesAsync
    cuMemcpyWithAttributesAsync_ptsz cuMemsetD16 cuMemsetD16Async cuMemsetD16Async_ptsz
    cuMemsetD16_v2 cuMemsetD16_v2_ptds cuMemsetD2D16 cuMemsetD2D16Async cuMemsetD2D16Async_ptsz
    cuMemsetD2D16_v2 cuMemsetD2D16_v2_ptds cuMemsetD2D32 cuMemsetD2D32Async cuMemsetD2D32Async_ptsz
    cuMemsetD2D32_v2 cuMemsetD2D32_v2_ptds cuMemsetD2D8 cuMemsetD2D8Async cuMemsetD2D8Async_ptsz
    cuMemsetD2D8_v2 cuMemsetD2D8_v2_ptds cuMemsetD32 cuMemsetD32Async cuMemsetD32Async_ptsz
    cuMemsetD32_v2 cuMemsetD32_v2_ptds cuMemsetD8 cuMemsetD8Async cuMemsetD8Async_ptsz cuMemsetD8_v2
    cuMemsetD8_v2_ptds
}
