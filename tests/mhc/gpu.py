"""What the GPU tests need beyond PyTorch: a look inside graphs, green contexts and unfriendly kernels."""

import ctypes
import functools
import time
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from pathlib import Path

import pytest
import torch

from sennit import pack, partition

from .cases import sm_count
from .checks import assert_same_bits

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute


def has_tuned_boundary():
    """On Hopper and Blackwell, unless the pack is for a plain target such as sm_90."""
    shape = {"dtype": "bf16", "streams": 4, "hidden": 4096, "tokens": 1}
    return pack.explain(pack.Call("mhc.post_pre", shape, device=0))["kernel"].startswith("mhc_sm90")


def need_tuned_boundary():
    if not has_tuned_boundary():
        pytest.skip("is about the tuned boundary, which this GPU or this pack lacks")


def has_hopper_kernels():
    """The products and the fused collectives too."""
    return has_tuned_boundary() and torch.cuda.get_device_capability() == (9, 0)


def need_hopper_kernels():
    if not has_hopper_kernels():
        pytest.skip("is about the Hopper kernels, which this GPU or this pack lacks")


def needs_cuda():
    if torch.version.hip:
        pytest.skip("uses NVIDIA's driver or compiler")


@functools.cache
def _driver():
    needs_cuda()
    return ctypes.CDLL("libcuda.so.1")


def cu(name, *arguments):
    status = getattr(_driver(), name)(*arguments)
    if status != 0:
        raise RuntimeError(f"{name} failed with CUresult {status}")


def made_by(name, *arguments):
    """The handle that a driver call returns through its first argument."""
    handle = c_void_p()
    cu(name, byref(handle), *arguments)
    return handle


def capture(body, stream=None, keep=False):
    """A graph of `body`, and what it returned."""
    graph = torch.cuda.CUDAGraph(keep_graph=keep)
    with torch.cuda.graph(graph, stream=stream):
        returned = body()
    return graph, returned


class _KernelNode(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid_block_and_shared", c_uint * 7),
        ("parameters", c_void_p),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    )


def _params_of(node):
    params = _KernelNode()
    cu("cuGraphKernelNodeGetParams_v2", node, byref(params))
    return params


def _node_name(node):
    kind = c_int(-1)
    cu("cuGraphNodeGetType", node, byref(kind))
    if kind.value != 0:
        return {1: "memcpy", 2: "memset"}.get(kind.value, f"node of type {kind.value}")
    params, name = _params_of(node), c_char_p()
    if params.kernel:
        cu("cuKernelGetName", byref(name), c_void_p(params.kernel))
    else:
        cu("cuFuncGetName", byref(name), c_void_p(params.function))
    return name.value.decode()


def _nodes_of(graph):
    handle, count = c_void_p(graph.raw_cuda_graph()), c_size_t()
    cu("cuGraphGetNodes", handle, None, byref(count))
    nodes = (c_void_p * count.value)()
    if count.value:
        cu("cuGraphGetNodes", handle, nodes, byref(count))
    return [c_void_p(node) for node in nodes]


def launches_of(body):
    """The names of the kernels, copies and memsets that `body` puts on its stream."""
    graph, _ = capture(body, keep=True)
    return [_node_name(node) for node in _nodes_of(graph)]


def rooms_of(body):
    """The blocks and the bytes of dynamic shared memory of each kernel that `body` launches."""
    graph, _ = capture(body, keep=True)
    sizes = (_params_of(node).grid_block_and_shared for node in _nodes_of(graph))
    return [(each[0], each[6]) for each in sizes]


@contextmanager
def editing_argument(graph):
    """The 64-bit words of the argument of a graph's one kernel, to change before its first replay."""
    (node,) = _nodes_of(graph)
    params, offset, size = _params_of(node), c_size_t(), c_size_t()
    getter = "cuKernelGetParamInfo" if params.kernel else "cuFuncGetParamInfo"
    cu(getter, c_void_p(params.kernel or params.function), c_size_t(0), byref(offset), byref(size))
    words = (c_ulonglong * (size.value // 8))()
    ctypes.memmove(words, c_void_p.from_address(params.parameters).value, size.value)
    yield words
    pointer = c_void_p(ctypes.addressof(words))
    params.parameters = ctypes.addressof(pointer)
    cu("cuGraphKernelNodeSetParams_v2", node, byref(params))


def launch_in_place_of(graph, cubin, name):
    """Runs another kernel, with the grid and the arguments of a graph's one kernel."""
    (node,) = _nodes_of(graph)
    params = _params_of(node)
    function = made_by("cuModuleGetFunction", made_by("cuModuleLoadData", cubin.read_bytes()), name.encode())
    cu("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, params.grid_block_and_shared[6])
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    cu("cuLaunchKernel", function, *params.grid_block_and_shared, stream, c_void_p(params.parameters), None)


@functools.cache
def green_stream(sms):
    """A stream that may use only `sms` SMs. It outlasts its partition, which other tests would miss."""
    (part,) = partition.split("cuda", [sms])
    with part:
        assert part.sm_count == sms
        return part.stream


def compile_neighbours(major, minor):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = Path(__file__).with_name("neighbours.cu")
    _, program = nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{major}{minor}".encode()])
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    return cubin


@functools.cache
def _neighbour(name):
    needs_cuda()
    torch.cuda.synchronize()  # makes PyTorch's context current
    module = made_by("cuModuleLoadData", compile_neighbours(*torch.cuda.get_device_capability()))
    return made_by("cuModuleGetFunction", module, name.encode())


def _launch(function, blocks, threads, shared_bytes, stream, *words):
    values = [c_ulonglong(word) for word in words]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    handle = c_void_p(stream.cuda_stream)
    cu("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, shared_bytes, handle, pointers, None)


def copy_late(target, source):
    """Copies in a kernel that lets its successor start long before the first byte is written."""
    words = target.numel() * target.element_size() // 4
    stream = torch.cuda.current_stream()
    _launch(_neighbour("copy_late"), 8, 256, 0, stream, target.data_ptr(), source.data_ptr(), words)


def next_turn(live, table, inputs, counts):
    """See neighbours.cu. All are 64-bit words."""
    arguments = (live.data_ptr(), table.data_ptr(), len(table), inputs, len(live), counts.data_ptr())
    _launch(_neighbour("next_turn"), len(counts) - 1, 512, 0, torch.cuda.current_stream(), *arguments)


def mark_sms():
    """A tensor that will hold 1 at the %smid of each SM that the current stream may use."""
    used = torch.zeros(1024, dtype=torch.int32, device="cuda")
    _launch(_neighbour("mark_sms"), 1024, 1024, 0, torch.cuda.current_stream(), used.data_ptr())
    return used


@contextmanager
def holding_sms(count, stream):
    """Fills `count` SMs from `stream` until the block ends, and fails if it had to let go earlier.

    Inside, synchronise single streams only, and launch no kernel for the first time: loading one
    can wait for the whole device.
    """
    function = _neighbour("hold_sm")
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    cu("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    flags = torch.zeros(2 + count, dtype=torch.int32).pin_memory()
    released, expired, started = flags[0], flags[1], flags[2:]
    relay = torch.zeros(1, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    _launch(function, count, 1024, shared_bytes, stream, flags.data_ptr(), relay.data_ptr())
    try:
        deadline = time.monotonic() + 5
        while not started.all():
            assert time.monotonic() < deadline, "the neighbour did not get its SMs"
        yield
    finally:
        released.fill_(1)
        stream.synchronize()
    assert not expired, "the work did not finish while the SMs were held"


def assert_few_sms_suffice(call, expected):
    """`call(out)` gives those bits on a small partition, and with all SMs but one held."""
    out, ours = expected.blank(), torch.cuda.Stream()

    def run_on(stream):
        with torch.cuda.stream(stream):
            call(out)
        stream.synchronize()

    for stream in (green_stream(8), ours):
        out.poison()
        torch.cuda.synchronize()
        run_on(stream)
        assert_same_bits(out, expected)
    out.poison()
    with holding_sms(sm_count("cuda") - 1, torch.cuda.Stream()):
        run_on(ours)
    assert_same_bits(out, expected)
