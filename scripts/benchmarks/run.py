"""Run benchmark suites against peer libraries, and print or record the result tables.

Keep the machine otherwise idle. Install the peers with `pip install -e ".[benchmark]"`.
"""

import argparse
import os
import platform
import re
import tempfile
from importlib import import_module, metadata
from pathlib import Path

os.environ.setdefault("TQDM_DISABLE", "1")

import torch
from common import ROOT, BenchmarkConfig

SUITES = (
    *("quality", "recipes", "training", "linear", "embedder", "embedding", "tsne", "umap"),
    *("neighbors", "inspection", "selection", "choosing", "scale", "growth", "interfaces"),
    *("commands", "reading", "image_text", "zero_shot", "speech", "speech_quality", "documents"),
    *("archives", "tables", "table_quality", "kmeans", "decisions", "drift"),
)
RESULTS_PAGE = ROOT / "docs" / "performance.md"


def describe_machine(device, packages):
    match = re.search(
        r"model name\s*: (.*)", "".join(path.read_text() for path in Path("/proc").glob("cpuinfo"))
    )
    cpu_name = match[1] if match else platform.processor()
    hardware = f"{cpu_name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    if device != "cpu":
        hardware += f", {torch.cuda.get_device_name(device)}"
    versions = (f"{package} {metadata.version(package)}" for package in ("torch", *packages))
    return f"{hardware}; Python {platform.python_version()}, {', '.join(versions)}."


def format_tables(rows):
    """Format one Markdown table per set of keys, omitting "Target" and empty columns."""
    markdown = ""
    for keys in dict.fromkeys(tuple(row) for row in rows):
        table_rows = [row for row in rows if tuple(row) == keys]
        column_names = [
            name for name in keys if name != "Target" and any(row[name] for row in table_rows)
        ]
        lines = [
            column_names,
            ["---"] * len(column_names),
            *([row[name] for name in column_names] for row in table_rows),
        ]
        markdown += "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
    return markdown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"gpu, or some of these: {', '.join(SUITES)}")
    parser.add_argument(
        "--device", default="cpu", help="the device for fx and for peers that support it"
    )
    parser.add_argument("--data", type=Path, default=os.environ.get("FX_TEST_DATA", "."))
    parser.add_argument(
        "--write", action="store_true", help=f"put the tables in {RESULTS_PAGE.name}"
    )
    parser.add_argument("--only", default="", help="run only rows or parts with this name")
    options = parser.parse_args()
    if options.only and options.write:
        parser.error("--write replaces whole tables and cannot be combined with --only")
    for suite_name in options.suites or SUITES:
        suite, rows = import_module(f"suites.{suite_name}"), []
        with tempfile.TemporaryDirectory() as temp_directory:
            config = BenchmarkConfig(
                options.data.resolve(), Path(temp_directory), options.device, options.only
            )
            for row in suite.run_suite(config):
                print(" | ".join(row.values()), flush=True)
                rows.append(row)
        print(describe_machine(options.device, suite.PACKAGES))
        if options.write:
            section_name = f"{suite_name} on {options.device.partition(':')[0]}"
            start_marker, end_marker = (
                f"<!-- {section_name} -->\n",
                f"<!-- end of {section_name} -->\n",
            )
            page = RESULTS_PAGE.read_text("utf-8")
            if start_marker not in page:
                page += f"\n### {section_name.capitalize()}\n\n{start_marker}{end_marker}"
            rows = suite.filter_rows(rows) if hasattr(suite, "filter_rows") else rows
            body = format_tables(rows) + describe_machine(options.device, suite.PACKAGES) + "\n"
            RESULTS_PAGE.write_text(
                page.partition(start_marker)[0]
                + start_marker
                + body
                + end_marker
                + page.partition(end_marker)[2],
                "utf-8",
            )


if __name__ == "__main__":
    main()
