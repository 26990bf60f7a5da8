"""How a command talks on stderr: plain progress lines, and one line when it fails."""

import functools
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn, ParamSpec

from tqdm import tqdm

from zoo.errors import ZooError

P = ParamSpec("P")

LESS_MEMORY = "use a smaller batch, sequence length or model, or more devices"


def command(main: Callable[P, object]) -> Callable[P, None]:
    """Wrap a command's `main`. What the user can put right is one line; a bug keeps its traceback."""

    @functools.wraps(main)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logger = logging.getLogger("zoo")
        handler, level, propagate = _StderrHandler(), logger.level, logger.propagate
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # absl puts a handler on the root logger, which would repeat each line
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            main(*args, **kwargs)
            sys.stdout.flush()
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except BrokenPipeError:
            # Python flushes stdout again as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise SystemExit(141) from None
        except ZooError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error))
        except MemoryError:
            _fail(f"out of memory: {LESS_MEMORY}")
        except (RuntimeError, ValueError) as error:
            if "Gloo" in str(error):
                _fail(f"lost touch with another process ({error}): start them all again to resume the run")
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _fail(f"out of device memory ({str(error).splitlines()[0]}): {LESS_MEMORY}")
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate

    return run


def _fail(message: str) -> NoReturn:
    tqdm.write(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    raise SystemExit(1)


class _StderrHandler(logging.Handler):
    """Writes above any progress bar, rather than through it."""

    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + self.format(record), file=sys.stderr)
