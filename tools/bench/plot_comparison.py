#!/usr/bin/env python3
"""Draws the results of compare_with_vllm.sh: Baton's throughput as a multiple of vLLM's.

    plot_comparison.py RESULTS_FOLDER OUT.png

Needs matplotlib.
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def throughputs(report: Path) -> dict[str, float]:
    """Output tokens a second for each named workload, at its highest load."""
    runs = json.loads(report.read_text())["runs"]
    return {run["label"].rpartition(": ")[2]: run["levels"][-1]["per_second"]["output_tokens"] for run in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    baton, vllm = (throughputs(args.results / f"{name}.json") for name in ("baton", "vllm"))
    workloads = list(baton)
    ratios = [baton[name] / vllm[name] for name in workloads]

    figure, axes = plt.subplots(figsize=(7, 1 + 0.3 * len(workloads)), layout="constrained")
    axes.bar_label(axes.barh(workloads, ratios), fmt="%.2f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Baton's throughput, with vLLM's as 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(args.out, dpi=100)


if __name__ == "__main__":
    main()
