"""These programs use simulated GPUs through the shim.

on_the_simulator.rs runs this file with the name of one function. Devices 0 and 1 are shares of
4Gi, and device 2 is a whole GPU.
"""

import fcntl
import os
import random
import signal
import subprocess
import sys
import threading
from ctypes import CDLL, byref, c_uint32, c_uint64

MIB = 1 << 20
GIB = 1 << 30
# A process's CUDA context takes 104Mi of the share.
ALLOCATABLE = 4 * GIB - 104 * MIB
OUT_OF_MEMORY = 2
LIBRARY = os.environ.get("LD_LIBRARY_PATH", sys.argv[-1]) + "/libcuda.so.1"
cuda = CDLL(LIBRARY)


def ok(status):
    assert status == 0, status


def start(device=0):
    context = c_uint64()
    ok(cuda.cuInit(0))
    ok(cuda.cuDevicePrimaryCtxRetain(byref(context), device))
    ok(cuda.cuCtxSetCurrent(context))
    return context


def free_and_total():
    free, total = c_uint64(), c_uint64()
    ok(cuda.cuMemGetInfo_v2(byref(free), byref(total)))
    return free.value, total.value


def assert_used(size):
    free, total = free_and_total()
    assert (free, total) == (ALLOCATABLE - size, ALLOCATABLE), (free / MIB, total / MIB)


def allocate(size, function=cuda.cuMemAlloc_v2, *rest):
    """Returns the address of the new block, or None if there is not enough memory."""
    address = c_uint64()
    status = function(byref(address), c_uint64(size), *rest)
    assert status in (0, OUT_OF_MEMORY), status
    return address if status == 0 else None


def spawn(function, **options):
    """Runs a function of this file in another process."""
    command = [sys.executable, __file__, function.__name__, os.path.dirname(LIBRARY)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options)


def null_pointers_and_unknown_addresses_are_passed_on():
    start()
    real = CDLL(LIBRARY.replace("so.1", "real.so"))
    figure = c_uint64()
    ok(cuda.cuMemGetInfo_v2(None, byref(figure)))
    assert figure.value == ALLOCATABLE
    for name, arguments in [
        ("cuMemGetInfo_v2", [None, None]),
        ("cuDeviceTotalMem_v2", [None, 0]),
        ("cuDeviceTotalMem_v2", [byref(figure), -1]),
        ("cuDeviceTotalMem_v2", [byref(figure), 99]),
        ("cuMemAlloc_v2", [byref(figure), c_uint64(0)]),
        ("cuMemCreate", [byref(figure), c_uint64(GIB), None, c_uint64(0)]),
        ("cuArray3DCreate_v2", [byref(figure), None]),
        ("cuMemFree_v2", [c_uint64(0xDEAD000)]),
        ("cuMemFreeAsync", [c_uint64(0xDEAD000), None]),
        ("cuMemRelease", [c_uint64(0xDEAD000)]),
    ]:
        assert cuda[name](*arguments) == real[name](*arguments), name
    assert allocate(2**64 - 1) is None
    block = allocate(GIB)
    ok(cuda.cuMemFree_v2(block))
    assert cuda.cuMemFree_v2(block) != 0
    assert_used(0)


def the_old_forms_with_32_bit_sizes_are_counted():
    start()
    free, total, address = c_uint32(), c_uint32(), c_uint32()
    ok(cuda.cuMemGetInfo(byref(free), byref(total)))
    assert total.value == ALLOCATABLE
    assert allocate(3 * GIB)
    assert cuda.cuMemAlloc(byref(address), c_uint32(GIB)) == OUT_OF_MEMORY


def cycles_through_pools_do_not_drift():
    start()
    sizes = random.Random(1)
    blocks = []
    for _ in range(500):
        block = allocate(sizes.randrange(1, 600 * MIB), cuda.cuMemAllocAsync, None)
        if block:
            blocks.append(block)
        if not block or sizes.random() < 0.4:
            block = blocks.pop(sizes.randrange(len(blocks)))
            if sizes.random() < 0.5:
                ok(cuda.cuMemFreeAsync(block, None))
            else:
                ok(cuda.cuMemFree_v2(block))
    for block in blocks:
        ok(cuda.cuMemFreeAsync(block, None))
    ok(cuda.cuStreamSynchronize(None))
    assert_used(0)


def a_pool_that_keeps_freed_memory_is_charged_and_gives_way():
    start()
    pool = c_uint64()
    release_threshold = 4
    ok(cuda.cuDeviceGetDefaultMemPool(byref(pool), 0))
    ok(cuda.cuMemPoolSetAttribute(pool, release_threshold, byref(c_uint64(2**64 - 1))))
    ok(cuda.cuMemFreeAsync(allocate(3 * GIB, cuda.cuMemAllocAsync, None), None))
    ok(cuda.cuCtxSynchronize())
    assert_used(3 * GIB)
    assert allocate(2 * GIB)
    assert_used(2 * GIB)


def memory_that_was_just_freed_on_a_stream_can_be_allocated_another_way():
    start()
    ok(cuda.cuMemFreeAsync(allocate(3 * GIB, cuda.cuMemAllocAsync, None), None))
    assert allocate(3 * GIB)


def a_refusal_does_not_spoil_a_capture():
    start()
    stream, graph = c_uint64(), c_uint64()
    ok(cuda.cuStreamCreate(byref(stream), 0))
    ok(cuda.cuMemFreeAsync(allocate(3 * GIB, cuda.cuMemAllocAsync, None), None))
    ok(cuda.cuStreamBeginCapture_v2(stream, 0))
    assert not allocate(3 * GIB)
    ok(cuda.cuStreamEndCapture(stream, byref(graph)))
    assert allocate(3 * GIB)


def a_refusal_does_not_spoil_a_recapture():
    start()
    stream, graph = c_uint64(), c_uint64()
    ok(cuda.cuStreamCreate(byref(stream), 0))
    ok(cuda.cuGraphCreate(byref(graph), 0))
    ok(cuda.cuMemFreeAsync(allocate(3 * GIB, cuda.cuMemAllocAsync, None), None))
    ok(cuda.cuStreamBeginRecaptureToGraph(stream, 0, graph, None, None))
    assert not allocate(3 * GIB)
    ok(cuda.cuStreamEndCapture(stream, byref(graph)))
    assert allocate(3 * GIB)


def large_code_is_charged_at_once_and_refused_beyond_the_share():
    start()
    code = c_uint64()
    ok(cuda.cuModuleLoadData(byref(code), b"1Gi"))
    assert_used(GIB)
    ok(cuda.cuLibraryLoadData(byref(code), b"1Gi", None, None, 0, None, None, 0))
    assert_used(2 * GIB)
    assert cuda.cuModuleLoadData(byref(code), b"3Gi") == OUT_OF_MEMORY
    assert cuda.cuLibraryLoadData(byref(code), b"3Gi", None, None, 0, None, None, 0) == OUT_OF_MEMORY
    assert_used(2 * GIB)


def an_executable_graph_is_charged():
    start()
    graph, handle = c_uint64(), c_uint64()
    ok(cuda.cuGraphCreate(byref(graph), 0))
    # Each simulated kernel takes 2Mi.
    for _ in range(50):
        ok(cuda.cuGraphAddKernelNode_v2(byref(handle), graph, None, c_uint64(0), None))
    ok(cuda.cuGraphInstantiateWithFlags(byref(handle), graph, c_uint64(0)))
    assert_used(100 * MIB)


def a_process_beyond_the_last_slot_gets_no_memory():
    slots = 1023
    usage = open(os.path.dirname(LIBRARY) + "/shares/share-0.usage", "r+b")
    usage.write(slots.to_bytes(8, "little"))
    usage.flush()
    # This looks as if a living process owned each slot.
    fcntl.lockf(usage, fcntl.LOCK_EX)
    assert spawn(gets_no_context).wait() == 0
    usage.close()
    assert spawn(the_limit_holds).wait() == 0


def gets_no_context():
    ok(cuda.cuInit(0))
    assert cuda.cuDevicePrimaryCtxRetain(byref(c_uint64()), 0) == OUT_OF_MEMORY


def a_pool_of_managed_memory_is_counted():
    start()
    pool = c_uint64()
    no_location = (c_uint32 * 2)()
    managed = 2
    ok(cuda.cuMemGetDefaultMemPool(byref(pool), no_location, managed))
    assert allocate(3 * GIB, cuda.cuMemAllocFromPoolAsync, pool, None)
    assert not allocate(GIB, cuda.cuMemAllocFromPoolAsync, pool, None)


def virtual_memory_is_charged_to_its_own_device_until_its_last_use():
    def create(location, device):
        properties = (c_uint32 * 8)(1, 0, location, device)
        return allocate(3 * GIB, cuda.cuMemCreate, properties, c_uint64(0))

    on_device = 1
    on_host = 2
    size = c_uint64(3 * GIB)
    zero = c_uint64(0)
    address = c_uint64()
    retained = c_uint64()
    start(0)
    handle = create(on_device, 1)
    assert create(on_host, 0) and not create(on_device, 1)
    assert_used(0)
    start(1)
    ok(cuda.cuMemAddressReserve(byref(address), size, zero, zero, zero))
    ok(cuda.cuMemMap(address, size, zero, handle, zero))
    ok(cuda.cuMemRelease(handle))
    ok(cuda.cuMemRetainAllocationHandle(byref(retained), address))
    ok(cuda.cuMemUnmap(address, size))
    assert_used(3 * GIB)
    ok(cuda.cuMemRelease(retained))
    assert_used(0)


def the_end_of_a_context_refunds_its_blocks():
    primary = start()
    second = c_uint64()
    ok(cuda.cuCtxCreate_v2(byref(second), 0, 0))
    assert allocate(GIB)
    assert_used(GIB + 104 * MIB)
    ok(cuda.cuCtxDestroy_v2(second))
    ok(cuda.cuCtxSetCurrent(primary))
    assert_used(0)
    for end in [cuda.cuDevicePrimaryCtxReset_v2, cuda.cuDevicePrimaryCtxRelease_v2]:
        assert allocate(3 * GIB)
        ok(end(0))
        start()
        assert_used(0)


def a_whole_gpu_beside_shares_is_left_alone():
    start(2)
    assert free_and_total()[1] > 14 * GIB and allocate(10 * GIB)


def take_all_on_a_signal():
    start()
    print("ready", flush=True)
    input()
    count = 0
    while allocate(8 * MIB):
        count += 1
    print(count, flush=True)
    sys.stdin.read()


def eight_processes_that_start_together_stay_within_the_share():
    processes = [spawn(take_all_on_a_signal) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    taken = sum(int(process.stdout.readline()) for process in processes) * 8 * MIB
    assert taken == 4 * GIB - 8 * 104 * MIB, taken / MIB


def threads_that_race_get_exactly_the_share():
    def take_all():
        ok(cuda.cuCtxSetCurrent(context))
        while allocate(8 * MIB):
            blocks.append(1)

    context = start()
    blocks = []
    threads = [threading.Thread(target=take_all) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(blocks) * 8 * MIB == ALLOCATABLE


def hold_most():
    start()
    assert allocate(3 * GIB)
    print("allocated", flush=True)
    sys.stdin.read()


def processes_are_counted_together():
    start()
    other = spawn(hold_most)
    assert other.stdout.readline() == "allocated\n"
    assert not allocate(GIB)
    other.kill()
    other.wait()
    assert allocate(3 * GIB) and not allocate(GIB)


def processes_are_counted_together_on_overlayfs():
    shares = os.path.dirname(LIBRARY) + "/shares"
    script = (
        'mkdir "$0.layers" && mount -t tmpfs layers "$0.layers" && '
        'mkdir "$0.layers/upper" "$0.layers/work" && '
        "mount -t overlay shares "
        '-o "lowerdir=$0,upperdir=$0.layers/upper,workdir=$0.layers/work" "$0" && exec "$@"'
    )
    program = [sys.executable, __file__, processes_are_counted_together.__name__]
    subprocess.run(["unshare", "--mount", "sh", "-c", script, shares, *program], check=True)


def allocate_and_free_for_ever():
    start()
    while True:
        block = allocate(3 * GIB)
        print("allocated", flush=True)
        ok(cuda.cuMemFree_v2(block))


def a_process_killed_at_any_moment_blocks_nobody():
    start()
    for cycles in range(1, 21):
        victim = spawn(allocate_and_free_for_ever)
        assert all(victim.stdout.readline() for _ in range(cycles))
        victim.kill()
        victim.wait()
        ok(cuda.cuMemFree_v2(allocate(ALLOCATABLE)))


def hold_and_fork():
    start()
    assert allocate(3 * GIB)
    if os.fork() == 0:
        print("forked", flush=True)
    sys.stdin.read()


def a_forked_child_does_not_keep_its_dead_parents_count():
    start()
    parent = spawn(hold_and_fork)
    assert parent.stdout.readline() == "forked\n"
    assert not allocate(2 * GIB)
    os.kill(parent.pid, signal.SIGKILL)
    os.waitpid(parent.pid, 0)
    assert allocate(ALLOCATABLE)


def the_limit_holds():
    start()
    assert not allocate(4 * GIB) and allocate(ALLOCATABLE) and not allocate(2 * MIB)


def the_limit_holds_with_an_empty_environment():
    assert spawn(the_limit_holds, env={}).wait() == 0


def a_damaged_usage_file_stops_no_program():
    usage = os.path.dirname(LIBRARY) + "/shares/share-0.usage"
    size = os.path.getsize(usage)
    for content in [b"\xff" * size, random.Random(1).randbytes(size), b""]:
        with open(usage, "wb") as file:
            file.write(content)
        assert spawn(the_limit_holds).wait() == 0
    os.remove(usage)
    assert spawn(the_limit_holds).wait() == 0


def it_starts_no_thread_and_keeps_no_descriptor():
    start()
    assert allocate(GIB) and not allocate(4 * GIB)
    assert len(os.listdir("/proc/self/task")) == 1
    descriptors = os.listdir("/proc/self/fd")
    files = [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in descriptors]
    assert not [file for file in files if "shares" in file], files


globals()[sys.argv[1]]()
