#!/usr/bin/env python3
"""Packs vLLM into one small archive for an offline Hopper host that already has PyTorch 2.11 (CUDA 13).

    pack_vllm.py OUT.tar.xz [--moe]
    # on the host: mkdir /tmp/peer && tar -C /tmp/peer -xf OUT.tar.xz
    #              PYTHONPATH=/tmp/peer VLLM_USE_FLASHINFER_SAMPLER=0 python3 -m vllm.entrypoints.cli.main serve DIR

The release is installed from PyPI. Machine code for other GPUs is blanked and optional parts are left out;
what an H100 executes for a dense model is untouched. --moe keeps the mixture-of-experts kernels too.
"""

import argparse
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

PINS = Path(__file__).with_name("pack_vllm.pins")
FATBIN_MAGIC = struct.pack("<IHH", 0xBA55ED50, 1, 16)
UNUSED = [
    "bin",
    "vllm/vllm-rs",
    "vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so",
    "vllm/third_party/deep_gemm",
    "vllm/third_party/fmha_sm100",
    "vllm/_flashmla*.so",
    "vllm/_qutlass*.so",
    "mistral_common/data/*",
    "pycountry/locales",
]


def blank_other_gpus(library: Path) -> None:
    """Zeroes each embedded image that is not machine code for sm_90, so that it compresses away."""
    data = bytearray(library.read_bytes())
    at = data.find(FATBIN_MAGIC)
    while at >= 0:
        entry, end = at + 16, at + 16 + struct.unpack_from("<Q", data, at + 8)[0]
        while entry < end <= len(data):
            kind, _, header, size = struct.unpack_from("<HHIQ", data, entry)
            if kind not in (1, 2):
                break
            if kind == 1 or struct.unpack_from("<I", data, entry + 28)[0] != 90:
                data[entry + header : entry + header + size] = bytes(size)
            entry += header + size
        at = data.find(FATBIN_MAGIC, max(entry, at + 16))
    library.unlink()
    library.write_bytes(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--moe", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch)
        platforms = [f"--platform=manylinux_2_{n}_x86_64" for n in range(17, 36)]
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "-q",
                "--no-deps",
                "--no-compile",
                "--only-binary=:all:",
                "--python-version=3.12",
                "--platform=manylinux2014_x86_64",
                *platforms,
                "--target",
                site,
                "-r",
                PINS,
            ],
            check=True,
        )
        for pattern in UNUSED + ([] if args.moe else ["vllm/_moe_C*.so"]):
            for path in site.glob(pattern):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for library in site.glob("vllm/**/*.so"):
            blank_other_gpus(library)
        subprocess.run(["tar", "-C", site, "-I", "xz -T0 -6", "-cf", args.archive.resolve(), "."], check=True)
    print(f"{args.archive}: {args.archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
