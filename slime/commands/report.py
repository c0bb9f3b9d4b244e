"""Makes report.html, one self-contained page of a run, from the files in its folder. The run may still go on."""

import argparse
from pathlib import Path

from slime.core.errors import UsageError
from slime.observability.run_files import write_atomically
from slime.report.page import REPORT, Page


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="slime report", description=__doc__, allow_abbrev=False)
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="The --run-dir of the run.")
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"An .html file. Default: {REPORT} in RUN_DIR.")
    args = parser.parse_args(argv)
    folder = args.run_dir.expanduser()
    output = (args.output or folder / REPORT).expanduser()
    if output.suffix not in (".html", ".htm"):
        raise UsageError(f"--output {output} would not open as a page. Name a file that ends in .html.")
    try:
        page = Page(folder)
        page.run.read_on()
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its kind and permissions.") from None
    try:
        write_atomically(output, page.render())
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Name another file with --output.") from None
    print(*(f"warning: {flaw}" for flaw in page.run.flaws), f"Wrote {output}", sep="\n")
    return 0
