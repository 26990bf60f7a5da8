import io
import logging
import os
import subprocess
import sys

import pytest

from zoo.cli.errors import command
from zoo.errors import ZooError


def run_raising(error):
    @command
    def main():
        raise error

    main()


@pytest.mark.parametrize(
    ("error", "start"),
    [
        (ZooError("a\nb: fix it"), "error: a b: fix it"),
        (OSError(28, "No space left on device", "runs/x"), "error: runs/x: No space left on device"),
        (MemoryError(), "error: out of memory"),
        (RuntimeError("RESOURCE_EXHAUSTED: 9 GiB\nbuffers..."), "error: out of device memory"),
    ],
)
def test_what_the_user_can_fix_is_one_line(error, start, capsys):
    with pytest.raises(SystemExit, match="1"):
        run_raising(error)
    out, err = capsys.readouterr()
    assert (out, err[: len(start)], err.count("\n")) == ("", start, 1)


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="a bug"):
        run_raising(ValueError("a bug"))


def test_ctrl_c_is_quiet(capsys):
    with pytest.raises(SystemExit, match="130"):
        run_raising(KeyboardInterrupt())
    assert capsys.readouterr() == ("", "")


def test_progress_goes_to_stderr_once(capsys):
    main = command(logging.getLogger("zoo.training").log)
    main(logging.INFO, "step %d", 1)
    main(logging.WARNING, "careful")
    assert capsys.readouterr() == ("", "step 1\nwarning: careful\n")


def test_a_closed_pipe_is_quiet():
    read, write = os.pipe()
    os.close(read)
    script = "from zoo.cli.errors import command; command(print)('x')"
    done = subprocess.run([sys.executable, "-c", script], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_text_that_the_terminal_cannot_show_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    command(print)("café")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"
