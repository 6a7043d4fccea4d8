"""The commands, and the exit status of each kind of error."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

from typer import Option, Typer

from onnx_verify.cli import batch, checks, supports, verbs
from onnx_verify.cli.lines import say
from onnx_verify.cli.parameters import with_groups
from onnx_verify.cli.watch import WORKER
from onnx_verify.errors import OnnxVerifyError, SoundnessAlarm

BAD_INPUT, ALARM, FAULT = 2, 3, 4

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # rich alone takes longer to import than all the rest of `--help`
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def _main(
    name: Annotated[
        bool, Option("--name", callback=supports.print_name, is_eager=True, help="Print the name.")
    ] = False,
    version: Annotated[
        bool,
        Option(
            "--version", callback=supports.print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Prove that an ONNX classifier keeps its answer on a whole region of inputs.

    \b
    Try:  onnx-verify radius zoo:sentiment --text "a warm and funny film"
    """


for _command in (
    verbs.verify,
    verbs.robust,
    verbs.radius,
    verbs.synonyms,
    checks.inspect,
    checks.crosscheck,
    batch.batch,
):
    app.command(short_help=_command.__doc__)(with_groups(_command))
app.command(context_settings=supports.SUPPORTS_SETTINGS)(supports.supports)


def _status(arguments: Sequence[str] | None, started: float) -> int:
    try:
        app(arguments, prog_name=supports.NAME, obj=started)
    except SystemExit as end:
        return int(end.code or 0)
    except SoundnessAlarm as alarm:
        say(f"soundness alarm, so there is no verdict: {alarm}", aside=True)
        return ALARM
    except OnnxVerifyError as error:
        say(f"error: {error}", aside=True)
        return BAD_INPUT
    except MemoryError:
        say("error: out of memory; a smaller --memory makes a query stop in time", aside=True)
        return BAD_INPUT
    except Exception:  # Python's own status for it, 1, would read as "not verified".
        traceback.print_exc()
        return FAULT
    return 0


def run(arguments: Sequence[str] | None, started: float) -> NoReturn:
    status = _status(arguments, started)
    if any(thread.name == WORKER for thread in threading.enumerate()):
        os._exit(status)  # An orderly exit would wait for the threads of the query left behind.
    gc.freeze()  # The last collection would only delay the exit.
    sys.exit(status)
