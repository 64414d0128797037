"""Uses Sennit as a ROCm build of PyTorch does, over the double, and prints what happened as JSON."""

import contextlib
import ctypes
import io
import json
import sys

import torch

from sennit import cli, fp8, mhc, pack, partition
from sennit.bench.comm import green_contexts
from sennit.comm import Communicator

double, libtorch_hip = map(ctypes.CDLL, sys.argv[1:])
torch.version.hip = "7.1"
torch.cuda.device_count = lambda: 2
torch.cuda.synchronize = lambda device: None
torch.cuda.device = lambda device: contextlib.nullcontext()


class Stream:
    def __init__(self, pointer, device):
        self.cuda_stream = pointer


torch.cuda.ExternalStream = Stream


class Launch(ctypes.Structure):
    """The start of a HipDoubleLaunch."""

    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("target", ctypes.c_char_p),
        ("sizes", ctypes.c_uint * 4),
        ("params", ctypes.c_size_t * 2),
        ("cus", ctypes.c_int),
    )


launches, memory = [], []


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Launch))
def note(launch):
    launches.append([launch[0].kernel.decode(), launch[0].target.decode(), launch[0].cus])
    return 0


def empty(*shape, dtype=torch.bfloat16):
    """A tensor on cuda:1 whose memory is the host's."""
    memory.append(host := torch.empty(shape, dtype=dtype))
    device = torch.device("cuda:1")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes)
    layout = {"nbytes": host.nbytes, "data_ptr": host.data_ptr(), "size": shape, "stride": host.stride()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        {**layout, "dtype": dtype, "device": device, "storage_offset": 0}, storage
    )


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(list(arguments))
    return printed.getvalue()


def call_ops():
    x, mixes = empty(8, 256), [empty(8, 4, dtype=torch.float32), empty(8, 4, 4, dtype=torch.float32)]
    mhc.post(x, empty(8, 4, 256), *mixes, out=empty(8, 4, 256))
    with Communicator.local(["cuda:1"])[0] as comm:
        comm.all_reduce(x, out=empty(8, 256))


facts = {
    "info": command("info"),
    "e4m3": [str(fp8.e4m3(f"cuda:{index}")) for index in range(2)],
    "shares": len(
        {stream.cuda_stream for stream in green_contexts.disjoint_streams(torch.device("cuda:0"), 8)}
    ),
}
small, rest = partition.split("cuda:1", [20, None])
facts["split"] = [small.sm_count, rest.sm_count]
if any(target["target"] == "gfx950" for found in pack.describe()["packs"] for target in found["targets"]):
    double.hip_double_set_runner(note)
    (ctypes.c_void_p * 2).in_dll(libtorch_hip, "current_streams")[1] = small.stream.cuda_stream
    call_ops()
    facts["launches"] = launches
    facts["explained"] = command(
        "explain", "mhc.post", "--device", "cuda:1", "--tokens", "8", "--hidden", "256"
    )
print(json.dumps(facts))
