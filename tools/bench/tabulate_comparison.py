#!/usr/bin/env python3
"""Prints the results of compare_with_vllm.sh as a Markdown table. Each pair is Baton's figure and then vLLM's.

tabulate_comparison.py RESULTS_FOLDER
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Level = dict[str, Any]

# Baton's report, vLLM's, and the rate that they are compared by.
PAIRS = [
    ("baton", "vllm", "output_tokens"),
    ("agents-baton", "agents-vllm", "goodput"),
    ("tiers-baton", "tiers-vllm", "goodput"),
    ("tiers-baton", "tiers-vllm-offloading", "goodput"),
]
DETAILS: dict[str, Callable[[Level], float | None]] = {
    "Median first token, ms": lambda level: level["tally"]["ttft"]["p50_ms"],
    "99th-percentile gap, ms": lambda level: level["tally"]["gap"]["p99_ms"],
    "Failed": lambda level: sum(level["tally"]["errors"].values()),
}


def levels(report: Path) -> dict[tuple[str, str], Level]:
    """By workload and load. A server that has not been timed has none."""
    found = {}
    for run in json.loads(report.read_text())["runs"] if report.exists() else []:
        for level in run["levels"]:
            load = level["load"]
            amount = f"{load['rate']:g}/s" if "rate" in load else str(load["clients"])
            found[run["label"].rpartition(": ")[2], amount] = level
    return found


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    results = parser.parse_args().results
    headings = ["Workload", "Load", "Peer", "Compared by", "A second", "Ratio", *DETAILS]
    print_row(headings)
    print_row(["---"] * len(headings))
    for baton, peer, rate in PAIRS:
        ours, theirs = levels(results / f"{baton}.json"), levels(results / f"{peer}.json")
        for key in (key for key in ours if key in theirs):
            pair = ours[key], theirs[key]
            rates = [level["per_second"][rate] for level in pair]
            ratio = f"{rates[0] / rates[1]:.2f}" if rates[1] else "-"
            details = ["; ".join(figure(detail(level)) for level in pair) for detail in DETAILS.values()]
            print_row([*key, peer, rate.replace("_", " "), "; ".join(map(figure, rates)), ratio, *details])


if __name__ == "__main__":
    main()
