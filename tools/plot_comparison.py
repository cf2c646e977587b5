#!/usr/bin/env python3
"""Draws the results of compare_with_vllm.sh: Baton's throughput as a multiple of vLLM's.

    plot_comparison.py RESULTS_FOLDER OUT.png

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    baton, vllm = (json.loads((args.results / f"{name}.json").read_text()) for name in ("baton", "vllm"))
    workloads = [name for name in baton if name != "start"]
    ratios = [baton[name]["tok_s"] / vllm[name]["tok_s"] for name in workloads]

    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    axes.bar_label(axes.barh(workloads, ratios), fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Baton's throughput, with vLLM's as 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
