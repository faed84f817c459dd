"""The command line. Each command imports what it needs when it runs, so that help is quick."""

import sys

import typer

from hipserve.cli import bench, convert, doctor, plan, run, serve, verify
from hipserve.errors import HipserveError
from hipserve.settings import StartError

app = typer.Typer(
    help="Compile hipDNN graphs and run them on GPUs.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, run.run, plan.plan, verify.verify, bench.bench, doctor.doctor, convert.convert):
    app.command()(command)


def main() -> None:
    """A mistake of the user's is one line on standard error, with no traceback."""
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="hipserve", standalone_mode=False))
    except typer.TyperException as error:
        problem, status = error.format_message(), error.exit_code
    except (HipserveError, StartError, OSError) as error:
        problem, status = str(error), 1
    except typer.Abort:
        sys.exit(130)
    print(f"hipserve: {problem}", file=sys.stderr)
    sys.exit(status)
