"""These programs use NVIDIA's own libraries through the shim.

on_nvidias_libraries.rs runs this file with the name of one function, and that function's arguments.
"""

import ctypes
import os
import subprocess
import sys
from ctypes import CDLL, byref, c_uint64

PER_THREAD_STREAM = 2
# The shim has to replace at least these functions.
WRAPPED = [
    "cuMemAlloc_v2",
    "cuMemGetInfo_v2",
    "cuMemAllocManaged",
    "cuMemAllocAsync",
    "cuMemAllocAsync_ptsz",
    "cuLaunchKernel",
    "cuGraphLaunch",
    "cuMemcpyDtoH_v2",
    "cuStreamSynchronize",
]


def address(library, name):
    return ctypes.cast(library[name], ctypes.c_void_p).value


def libraries():
    """Returns the shim, and NVIDIA's library behind it."""
    return CDLL("libcuda.so.1"), CDLL("libcuda.real.so")


def lookups():
    def look_up(name, version, flags=0):
        old, new = c_uint64(), c_uint64()
        status = shim.cuGetProcAddress(name.encode(), byref(old), version, c_uint64(flags))
        shim.cuGetProcAddress_v2(name.encode(), byref(new), version, c_uint64(flags), None)
        assert status != 0 or old.value == new.value, name
        return new.value

    shim, real = libraries()
    assert CDLL("libcuda.so")._handle == shim._handle
    for name, version, flags, export in [
        ("cuMemAlloc", 2000, 0, "cuMemAlloc"),
        ("cuMemAlloc", 12000, 0, "cuMemAlloc_v2"),
        ("cuMemCreate", 12000, 0, "cuMemCreate"),
        ("cuMemAllocAsync", 12000, PER_THREAD_STREAM, "cuMemAllocAsync_ptsz"),
        ("cuLaunchKernel", 12000, 0, "cuLaunchKernel"),
        ("cuLaunchKernelEx", 12000, PER_THREAD_STREAM, "cuLaunchKernelEx_ptsz"),
        ("cuCtxCreate", 11040, 0, "cuCtxCreate_v3"),
        ("cuGetProcAddress", 11030, 0, "cuGetProcAddress"),
        ("cuGetProcAddress", 12000, 0, "cuGetProcAddress_v2"),
    ]:
        assert look_up(name, version, flags) == address(shim, export), export
        assert address(shim, export) != address(real, export), export
    for name in ["cuGetExportTable", "cuMemAddressReserve"]:
        assert look_up(name, 12000) == address(shim, name) == address(real, name), name
    assert look_up("cudnnCreate", 12000) == 0


def exports(name):
    path = os.path.join(os.environ["LD_LIBRARY_PATH"], name)
    symbols = subprocess.check_output(["nm", "-D", "--format=posix", path], text=True)
    return dict(line.split()[:2] for line in symbols.splitlines())


def same_names():
    shim, real = libraries()
    listed = exports("libcuda.so.1")
    names = [name for name in listed | exports("libcuda.real.so") if name.startswith("cu")]
    # Neither driver has this one, which the shim wraps where it exists.
    for name in names + ["cuStreamBeginRecaptureToGraph"]:
        assert hasattr(shim, name) == hasattr(real, name), name
    assert len(names) > 500 and not hasattr(shim, "cuStreamBeginRecaptureToGraph")
    # Work that went past the shim would make a busy claim look idle.
    for name in names:
        if name.startswith(("cuLaunch", "cuGraphLaunch", "cuMemcpy", "cuMemset")) and hasattr(real, name) and "HostFunc" not in name:
            assert address(shim, name) != address(real, name), name
    # CUDA has not been initialised, so these get as far as NVIDIA's answer to that.
    nothing = [c_uint64()] * 11
    for name in ["cuLaunchKernel", "cuMemcpyDtoH_v2", "cuStreamSynchronize", "cuStreamQuery"]:
        assert shim[name](*nothing) == real[name](*nothing) != 0, name
    # A debugger reads the file, and must not take a stub for NVIDIA's function.
    assert not [name for name in listed if name.startswith("cudbg")]


def runtime(path):
    """The runtime keeps the functions that it has looked up in its own writable memory."""
    CDLL(path).cudaGetDeviceCount(byref(ctypes.c_int()))
    mappings = [line.split() for line in open("/proc/self/maps")]
    last = max(index for index, fields in enumerate(mappings) if "libcudart" in fields[-1])
    words = set()
    # Its variables that start as zero follow its file, in a mapping with no name.
    for fields in mappings[last : last + 2]:
        start, end = (int(edge, 16) for edge in fields[0].split("-"))
        if "w" in fields[1]:
            words.update((c_uint64 * ((end - start) // 8)).from_address(start))
    shim, real = libraries()
    for name in WRAPPED:
        assert address(shim, name) in words and address(real, name) not in words, name
    assert address(real, "cuModuleGetLoadingMode") in words


def pynvml(path):
    sys.path.insert(0, path)
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_DriverNotLoaded:
        pass
    real = CDLL("libnvidia-ml.real.so")
    for name, is_ours in [
        ("nvmlDeviceGetMemoryInfo", True),
        ("nvmlDeviceGetMemoryInfo_v2", True),
        ("nvmlInit_v2", False),
    ]:
        found = ctypes.cast(pynvml._nvmlGetFunctionPointer(name), ctypes.c_void_p).value
        assert (found != address(real, name)) == is_ours, name
    status = pynvml.nvmlLib.nvmlDeviceGetMemoryInfo(None, None)
    assert status == real.nvmlDeviceGetMemoryInfo(None, None) != 0


globals()[sys.argv[1]](*sys.argv[2:])
