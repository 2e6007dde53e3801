//! Provides what a library without `std` still needs: a heap, and a panic handler that aborts.

use core::{
    alloc::{GlobalAlloc, Layout},
    panic::PanicInfo,
};

use crate::libc::abort;

unsafe extern "C" {
    fn malloc(size: usize) -> *mut u8;
    fn free(block: *mut u8);
}

struct Malloc;

// SAFETY: `malloc` aligns to 16 bytes, and no type in this crate needs more.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: any size is valid.
        unsafe { malloc(layout.size()) }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from `alloc`.
        unsafe { free(block) }
    }
}

#[global_allocator]
static HEAP: Malloc = Malloc;

#[panic_handler]
fn panic(_: &PanicInfo) -> ! {
    abort()
}

extern "C" fn never_unwinds() -> ! {
    abort()
}

// The `alloc` crate comes compiled for unwinding, and names these two. They stay hidden: a program
// has its own.
core::arch::global_asm!(
    ".globl _Unwind_Resume, rust_eh_personality",
    ".hidden _Unwind_Resume, rust_eh_personality",
    ".set _Unwind_Resume, {0}",
    ".set rust_eh_personality, {0}",
    sym never_unwinds,
);
