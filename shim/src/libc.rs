//! Wraps the few C library calls that the shim makes in safe functions. All of them exist in glibc
//! 2.17, and the constants are the same on x86-64 and Arm.

use alloc::{ffi::CString, string::String, vec::Vec};
use core::{
    ffi::{CStr, c_char, c_int, c_void},
    ptr::{self, NonNull},
};

const CLOCK_MONOTONIC_COARSE: c_int = 6;
const O_RDONLY: c_int = 0;
const O_RDWR: c_int = 2;
const O_CLOEXEC: c_int = 0o2000000;
const SEEK_END: c_int = 2;
const PROT_NONE: c_int = 0;
const PROT_READ_WRITE: c_int = 3;
const MAP_SHARED: c_int = 1;
const MAP_FAILED: usize = usize::MAX;
const MADV_DONTFORK: c_int = 10;
const F_OFD_GETLK: c_int = 36;
const F_OFD_SETLK: c_int = 37;
const F_WRLCK: i16 = 1;
const F_UNLCK: i16 = 2;
const RTLD_LAZY: c_int = 1;
const RTLD_NOLOAD: c_int = 4;
/// Where `d_name` starts in `struct dirent`.
const DIRENT_NAME_OFFSET: usize = 19;

#[repr(C)]
struct Flock {
    kind: i16,
    whence: i16,
    start: i64,
    length: i64,
    pid: c_int,
}

#[derive(Default)]
#[repr(C)]
struct Timespec {
    seconds: u64,
    nanoseconds: u64,
}

impl Timespec {
    fn in_nanoseconds(&self) -> u64 {
        self.seconds * 1_000_000_000 + self.nanoseconds
    }
}

#[repr(C)]
struct DlInfo {
    file_name: *const c_char,
    rest: [usize; 3],
}

unsafe extern "C" {
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn read(fd: c_int, buffer: *mut c_void, size: usize) -> isize;
    fn readlink(path: *const c_char, buffer: *mut c_char, size: usize) -> isize;
    fn lseek(fd: c_int, offset: i64, whence: c_int) -> i64;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn mmap(
        address: *mut c_void,
        size: usize,
        protection: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    fn madvise(address: *mut c_void, size: usize, advice: c_int) -> c_int;
    fn opendir(path: *const c_char) -> *mut c_void;
    fn readdir(dir: *mut c_void) -> *const c_char;
    fn closedir(dir: *mut c_void) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    fn dladdr(address: *const c_void, info: *mut DlInfo) -> c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    fn setenv(name: *const c_char, value: *const c_char, overwrite: c_int) -> c_int;
    safe fn clock_gettime(clock: c_int, time: &mut Timespec) -> c_int;
    safe fn clock_getres(clock: c_int, tick: &mut Timespec) -> c_int;
    safe fn dlerror() -> *const c_char;
    pub safe fn abort() -> !;
    pub safe fn getpid() -> c_int;
    pub safe fn sched_yield() -> c_int;
    pub safe fn usleep(microseconds: u32) -> c_int;
    /// What `pthread_atfork` calls. Old versions of glibc have that name only in a static library.
    safe fn __register_atfork(
        before: extern "C" fn(),
        parent: extern "C" fn(),
        child: extern "C" fn(),
        object: usize,
    );
}

pub fn at_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    __register_atfork(before, in_parent, in_child, 0);
}

/// In nanoseconds. Reading this clock takes no system call, and no timer of the processor.
#[inline]
pub fn coarse_time() -> u64 {
    let mut time = Timespec::default();
    clock_gettime(CLOCK_MONOTONIC_COARSE, &mut time);
    time.in_nanoseconds()
}

/// The nanoseconds by which that clock advances.
pub fn coarse_tick() -> u64 {
    let mut tick = Timespec::default();
    clock_getres(CLOCK_MONOTONIC_COARSE, &mut tick);
    tick.in_nanoseconds()
}

pub fn variable(name: &str) -> Option<String> {
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string, and so is a result that is not null.
    let value = unsafe { CStr::from_ptr(NonNull::new(getenv(name.as_ptr()).cast_mut())?.as_ptr()) };
    value.to_str().ok().map(Into::into)
}

pub fn set_variable(name: &str, value: &str) {
    if let (Ok(name), Ok(value)) = (CString::new(name), CString::new(value)) {
        // SAFETY: both are C strings, which the call copies.
        unsafe { setenv(name.as_ptr(), value.as_ptr(), 1) };
    }
}

pub struct File(c_int);

impl File {
    pub fn open_to_read(path: &str) -> Option<Self> {
        Self::open(path, O_RDONLY)
    }

    pub fn open_to_write(path: &str) -> Option<Self> {
        Self::open(path, O_RDWR)
    }

    fn open(path: &str, mode: c_int) -> Option<Self> {
        let path = CString::new(path).ok()?;
        // SAFETY: the path is a C string.
        let fd = unsafe { open(path.as_ptr(), mode | O_CLOEXEC) };
        (fd >= 0).then(|| Self(fd))
    }

    /// The start of the file, which is all of a limit file.
    pub fn read_text(&self) -> Option<String> {
        let mut buffer = [0_u8; 1024];
        // SAFETY: the buffer has the size that is passed.
        let size = unsafe { read(self.0, buffer.as_mut_ptr().cast(), buffer.len()) };
        text(&buffer, size)
    }

    /// Maps the first `size` bytes for as long as the process lives. `None` if the file is shorter.
    pub fn map(&self, size: usize) -> Option<NonNull<c_void>> {
        // SAFETY: seeking touches no memory.
        let length = unsafe { lseek(self.0, 0, SEEK_END) };
        if length < size as i64 {
            return None;
        }
        self.map_with(size, PROT_READ_WRITE)
    }

    fn map_with(&self, size: usize, protection: c_int) -> Option<NonNull<c_void>> {
        // SAFETY: the kernel chooses an address that is not in use.
        let address = unsafe { mmap(ptr::null_mut(), size, protection, MAP_SHARED, self.0, 0) };
        NonNull::new(address).filter(|address| address.addr().get() != MAP_FAILED)
    }

    /// Takes the lock on one byte if nobody has it. It never waits.
    pub fn try_lock(&self, byte: i64) -> bool {
        self.lock_call(F_OFD_SETLK, byte).is_some()
    }

    /// Also returns true if the kernel does not answer.
    pub fn is_locked(&self, byte: i64) -> bool {
        self.lock_call(F_OFD_GETLK, byte)
            .is_none_or(|lock| lock.kind != F_UNLCK)
    }

    fn lock_call(&self, command: c_int, byte: i64) -> Option<Flock> {
        let mut lock = Flock {
            kind: F_WRLCK,
            whence: 0,
            start: byte,
            length: 1,
            pid: 0,
        };
        // SAFETY: both commands take a pointer to this structure.
        let result = unsafe { fcntl(self.0, command, &raw mut lock) };
        (result == 0).then_some(lock)
    }

    /// Closes the file, and keeps its locks until this process exits, is killed or runs another
    /// program.
    ///
    /// A mapping holds the locks in place of a descriptor. So a program that closes all descriptors
    /// does not lose them, and a forked child, which does not get this mapping, does not keep
    /// them after its parent's death.
    pub fn keep_locks(self) -> Option<()> {
        let address = self.map_with(1, PROT_NONE)?;
        // SAFETY: the mapping is this function's own, and nothing reads it.
        unsafe { madvise(address.as_ptr(), 1, MADV_DONTFORK) };
        Some(())
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own.
        unsafe { close(self.0) };
    }
}

fn text(buffer: &[u8], size: isize) -> Option<String> {
    let filled = buffer.get(..usize::try_from(size).ok()?)?;
    str::from_utf8(filled).ok().map(Into::into)
}

/// The names in a directory. `None` if it cannot be read.
pub fn list_dir(path: &str) -> Option<Vec<String>> {
    let path = CString::new(path).ok()?;
    let mut names = Vec::new();
    // SAFETY: each entry holds a C string at that offset, and is read before the next call.
    unsafe {
        let dir = NonNull::new(opendir(path.as_ptr()))?.as_ptr();
        while let Some(entry) = NonNull::new(readdir(dir).cast_mut()) {
            let name = CStr::from_ptr(entry.as_ptr().add(DIRENT_NAME_OFFSET));
            names.extend(name.to_str().map(String::from));
        }
        closedir(dir);
    }
    Some(names)
}

/// The inode of this process's PID namespace.
pub fn pid_namespace() -> Option<u64> {
    let mut buffer = [0_u8; 64];
    // SAFETY: the buffer has the size that is passed.
    let size = unsafe {
        readlink(
            c"/proc/self/ns/pid".as_ptr(),
            buffer.as_mut_ptr().cast(),
            buffer.len(),
        )
    };
    text(&buffer, size)?
        .strip_prefix("pid:[")?
        .strip_suffix(']')?
        .parse()
        .ok()
}

/// The directory that this library was loaded from.
pub fn own_dir() -> Option<String> {
    let mut info = DlInfo {
        file_name: ptr::null(),
        rest: [0; 3],
    };
    // SAFETY: on success the name is a C string that lives as long as this library is loaded.
    let path = unsafe {
        let found =
            dladdr(own_dir as *const c_void, &raw mut info) != 0 && !info.file_name.is_null();
        found.then(|| CStr::from_ptr(info.file_name))?
    };
    Some(path.to_str().ok()?.rsplit_once('/')?.0.into())
}

/// The address of a function in a library that is already loaded.
pub fn find_function(library: &CStr, name: &CStr) -> Option<usize> {
    // SAFETY: both are C strings, and with `RTLD_NOLOAD` no code is loaded or run.
    let address = unsafe {
        let library = NonNull::new(dlopen(library.as_ptr(), RTLD_LAZY | RTLD_NOLOAD));
        library.and_then(|library| NonNull::new(dlsym(library.as_ptr(), name.as_ptr())))
    };
    if address.is_none() {
        // The program would otherwise find this error, and take it for its own.
        dlerror();
    }
    address.map(|address| address.as_ptr().expose_provenance())
}
