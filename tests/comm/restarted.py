"""For torchrun. In the first attempt rank 1 dies, while rank 0 is a communicator ahead of it."""

import os
import sys
import time

import torch
import torch.distributed as dist

from sennit.comm import Communicator

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("gloo")
store = dist.group.WORLD.get_group_store()
with Communicator(device="cpu", timeout=20) as comm:
    total = comm.all_reduce(torch.ones(()))
    if attempt == 0 and comm.rank == 1:
        for key in store.list_keys():  # Gloo's own would sometimes hang the next init_process_group
            if "sennit" not in key:
                store.delete_key(key)
        time.sleep(0.3)
        os._exit(1)
    with Communicator(device="cpu", timeout=20):
        pass
store.add("closed", 1)
while store.add("closed", 0) < 2:
    time.sleep(0.01)
sys.stdout.write(
    f"attempt {attempt}: sum {total:g}, keys {[k for k in store.list_keys() if 'sennit' in k]}\n"
)
