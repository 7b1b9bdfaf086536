"""Time weedrepro against stock tools, and print and save the table. docs/results.md describes the method.

python benchmarks/run.py                  all benchmarks; those of Stable Diffusion need a GPU
python benchmarks/run.py NAME [NAME ...]  only these; the other rows keep their saved figures
"""

import argparse
import importlib
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
from timing import BenchmarkOptions

BENCHMARKS_BY_MODULE = {
    "diffusion": ["generation_fast", "generation_fast_512", "generation_exact", "adapter_training"],
    "large_images": ["prepare_photos", "detector_training", "detector_training_48", "predict", "predict_20"],
    "commands": ["demo", "nothing_to_do", "help"],
}
BENCHMARK_NAMES = [name for names in BENCHMARKS_BY_MODULE.values() for name in names]
RESULT_COLUMNS = ["baseline_seconds", "seconds", "ratio", "hardware"]  # the other columns go to details.csv

type RowsByName = dict[str, dict[str, object]]


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and exit if a benchmark name is unknown."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARK_NAMES))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, help="directory for the tables")
    parser.add_argument("--keep", type=Path, help="a new working directory, which is not deleted afterwards")
    parser.add_argument("--toy", action="store_true", help="use tiny networks, to test the benchmark itself")
    parser.add_argument("--repeats", type=int, default=3, help="number of runs of each implementation")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in BENCHMARK_NAMES:
            parser.error(f"unknown benchmark {name}")
    return arguments


def read_saved_rows(directory: Path) -> RowsByName:
    """Return the rows of `results.csv` and `details.csv` in `directory`, joined by benchmark name."""
    if not (directory / "results.csv").exists():
        return {}
    results = pd.read_csv(directory / "results.csv", index_col=0)
    details = pd.read_csv(directory / "details.csv", index_col=0)
    return pd.concat([results, details], axis=1).to_dict("index")


def build_table(rows: RowsByName) -> pd.DataFrame:
    """Return `rows` as a table in the order of `BENCHMARK_NAMES`."""
    ordered_rows = {name: rows[name] for name in BENCHMARK_NAMES if name in rows}
    return pd.DataFrame.from_dict(ordered_rows, orient="index").rename_axis("work")


def save_rows(rows: RowsByName, directory: Path) -> None:
    """Write `rows` to `results.csv` and `details.csv` in `directory`."""
    table = build_table(rows)
    table[RESULT_COLUMNS].to_csv(directory / "results.csv", lineterminator="\n")
    table.drop(columns=RESULT_COLUMNS).to_csv(directory / "details.csv", lineterminator="\n")


def main() -> None:
    arguments = parse_arguments()
    rows = read_saved_rows(arguments.out)
    for module_name, names in BENCHMARKS_BY_MODULE.items():
        selected_names = [name for name in names if name in (arguments.names or BENCHMARK_NAMES)]
        if not selected_names:
            continue
        with nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as parent_directory:
            working_directory = Path(parent_directory, module_name).resolve()
            working_directory.mkdir(parents=True)
            options = BenchmarkOptions(working_directory, arguments.repeats, is_full_size=not arguments.toy)
            for result in importlib.import_module(module_name).run_benchmarks(selected_names, options):
                rows[result.name] = result.to_row()
                print(result.name, rows[result.name], flush=True)
                save_rows(rows, arguments.out)  # after each benchmark, so that an interruption loses only one
    print(build_table(rows)[RESULT_COLUMNS].to_string(na_rep=""))


if __name__ == "__main__":
    main()
