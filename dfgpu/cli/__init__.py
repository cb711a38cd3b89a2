"""The `dfgpu` command. NumPy loads only after the arguments are read, so help is instant."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from dfgpu.cli.parser import parse
from dfgpu.errors import DfgpuError

REFUSED = 1
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label may hold letters that the output's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        module, function = options.run.split(":")
        getattr(importlib.import_module(f"dfgpu.cli.{module}"), function)(options)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does; Python would complain again at its last flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except KeyboardInterrupt as interruption:
        return _stop(str(interruption) or "interrupted", INTERRUPTED)
    except MemoryError as error:
        return _stop(f"error: out of memory ({error}); set a lower budget with --memory", REFUSED)
    except (DfgpuError, OSError) as error:
        return _stop(f"error: {error}", REFUSED)
    return 0


def _stop(message: str, status: int) -> int:
    print(f"dfgpu: {message}", file=sys.stderr)
    return status
