//! A mutex for the threads of one process, since the shim is built without `std`. No mutex is
//! shared between processes, because a process could die while it holds one.

use core::{
    cell::UnsafeCell,
    ffi::{c_int, c_void},
};

unsafe extern "C" {
    fn pthread_mutex_lock(mutex: *mut c_void) -> c_int;
    fn pthread_mutex_unlock(mutex: *mut c_void) -> c_int;
}

pub struct Mutex<T> {
    /// Room for a `pthread_mutex_t`, which is unlocked when it is all zeros.
    raw: UnsafeCell<[u64; 8]>,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached with the lock held.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self {
            raw: UnsafeCell::new([0; 8]),
            value: UnsafeCell::new(value),
        }
    }

    /// `work` must call neither NVIDIA's library nor the loader. Either may be waiting for a thread
    /// that waits here.
    pub fn with<R>(&'static self, work: impl FnOnce(&mut T) -> R) -> R {
        self.lock();
        // SAFETY: the lock has just been taken.
        unsafe { self.unlock_after(work) }
    }

    /// For a fork handler, which takes the lock before the fork and gives it back on both sides.
    pub fn lock(&'static self) {
        // SAFETY: the mutex is initialised, and a static never moves.
        unsafe { pthread_mutex_lock(self.raw.get().cast()) };
    }

    /// # Safety
    /// This thread has called [`Self::lock`].
    pub unsafe fn unlock_after<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller holds the lock.
        unsafe {
            let result = work(&mut *self.value.get());
            pthread_mutex_unlock(self.raw.get().cast());
            result
        }
    }
}

/// Keeps a static [`Mutex`] usable in a forked child, where `$in_child` is given its value.
macro_rules! survive_fork {
    ($mutex:ident, $in_child:expr) => {
        #[cfg_attr(shared_object, used, unsafe(link_section = ".init_array"))]
        static REGISTER_FORK_HANDLERS: extern "C" fn() = {
            extern "C" fn before() {
                $mutex.lock();
            }
            extern "C" fn in_parent() {
                // SAFETY: `before` took the lock.
                unsafe { $mutex.unlock_after(|_| ()) }
            }
            extern "C" fn in_child() {
                let in_child = $in_child;
                // SAFETY: `before` took the lock, on the one thread that the child has.
                unsafe { $mutex.unlock_after(in_child) }
            }
            extern "C" fn register() {
                $crate::libc::at_fork(before, in_parent, in_child);
            }
            register
        };
    };
}
pub(crate) use survive_fork;
