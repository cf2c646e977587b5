"""A trainer's side of vLLM's weight transfer, with PyTorch's store and tensors, and NCCL.

Each line of its input is an order in JSON. It answers with the status and the body of its last call.
"""

import base64
import ctypes
import json
import os
import pickle
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import torch
from safetensors.torch import load_file
from torch.distributed import TCPStore

URL, KEY = sys.argv[1:]
DEVICE = "cuda"
# No multiple of the alignment, and smaller than the large tensors.
BUFFER_BYTES = 20_008
NCCL_TYPES = {torch.uint8: 1, torch.float32: 7, torch.bfloat16: 9}

Reply = tuple[int, Any]
nccl = ctypes.CDLL("libnccl.so.2")
caller = ThreadPoolExecutor(1)


class ncclUniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


def call(path: str, body: Any = None) -> Reply:
    method = "GET" if path.startswith("/get") else "POST"
    data = None if body is None else json.dumps(body).encode()
    request = Request(URL + path, data, {"authorization": f"Bearer {KEY}"}, method=method)
    try:
        with urlopen(request) as reply:
            return reply.status, json.load(reply)
    except HTTPError as error:
        return error.code, json.load(error)


def broadcasts(tensors: list[torch.Tensor], packing: str) -> Iterator[torch.Tensor]:
    if packing == "none":
        yield from tensors
        return
    capacity = BUFFER_BYTES // 16 * 16
    buffer = torch.empty(0, dtype=torch.uint8, device=DEVICE)
    for tensor in tensors:
        padding = buffer.new_full([-len(buffer) % 16 if packing == "cut" else 0], 255)
        buffer = torch.cat([buffer, padding, tensor.flatten().view(torch.uint8)])
        while len(buffer) > (capacity - 16 if packing == "cut" else BUFFER_BYTES):
            end = capacity if packing == "cut" else len(buffer)
            yield buffer[:end]
            buffer = buffer[end:]
    if len(buffer):
        yield buffer


class Trainer:
    def join(self, packing: str, by_store: bool) -> Reply:
        self.packing, self.communicator = packing, ctypes.c_void_p()
        size = 1 + call("/get_world_size")[1]["world_size"]
        unique = ncclUniqueId()
        assert nccl.ncclGetUniqueId(ctypes.byref(unique)) == 0
        info: dict[str, Any] = {"rank_offset": 1, "world_size": size}
        if packing == "cut":
            info |= {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        if by_store:
            info |= {"master_address": "127.0.0.1", "master_port": port}
        else:
            info["nccl_unique_id_b64"] = base64.b64encode(bytes(unique)).decode()
        joined = caller.submit(call, "/init_weight_transfer_engine", {"init_info": info})
        if by_store:
            self.store = TCPStore("127.0.0.1", port, size, True, use_libuv=False, master_listen_fd=listener.detach())
            self.store.set("broadcast_from/0/0", pickle.dumps(unique))
        zero = torch.zeros(1, device=DEVICE)
        assert nccl.ncclCommInitRank(ctypes.byref(self.communicator), size, unique, 0) == 0
        self.run(nccl.ncclAllReduce, zero)
        return joined.result()

    def run(self, collective: Any, tensor: torch.Tensor) -> None:
        """Its one argument of its own is 0: a sum, or this rank as the root."""
        at, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        assert collective(at, at, count, NCCL_TYPES[tensor.dtype], 0, self.communicator, None) == 0
        torch.cuda.synchronize()

    def send(self, folder: str, part: str = "", lists: bool = True, dies: bool = False) -> Reply:
        """Sends the tensors that have `part` in their names."""
        files = sorted(Path(folder).glob("*.safetensors"))
        tensors = {name: it for file in files for name, it in load_file(file, DEVICE).items() if part in name}
        listed = tensors if lists else {}
        info: dict[str, Any] = {
            "names": list(listed),
            "dtype_names": [str(it.dtype).removeprefix("torch.") for it in listed.values()],
            "shapes": [list(it.shape) for it in listed.values()],
        }
        if self.packing == "whole":
            info |= {"packed": True, "packed_buffer_size_bytes": BUFFER_BYTES}
        if (started := call("/start_weight_update"))[0] != 200:
            return started
        received: Future[Reply] = caller.submit(call, "/update_weights", {"update_info": info})
        for broadcast in broadcasts(list(tensors.values()), self.packing):
            self.run(nccl.ncclBroadcast, broadcast)
            if dies:
                # A small broadcast ends without its receivers. They refuse other calls once they are in theirs.
                while call("/resume")[0] != 409:
                    pass
                os._exit(0)
        return received.result() if received.result()[0] != 200 else call("/finish_weight_update")


trainer = Trainer()
for line in sys.stdin:
    order = json.loads(line)
    print("answer", json.dumps(getattr(trainer, order.pop("do"))(**order)), flush=True)
