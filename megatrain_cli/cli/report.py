"""`megatrain report`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from megatrain_cli.ui.text import single_line


def report(run: Annotated[Path, typer.Argument(metavar="RUN", readable=False, help="A run folder.")]) -> None:
    """Draw a run's curves to RUN/report.png. The run may still be going."""
    # Read when matplotlib is imported, which fails on a backend that it lacks, such as the one a notebook passes on.
    os.environ["MPLBACKEND"] = "agg"
    from megatrain_cli.ui.report.picture import write_report

    print(single_line(str(write_report(run))))
