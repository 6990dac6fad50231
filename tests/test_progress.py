import os
import pty
import sys

from attnlab.runtime.progress import Progress


def _show():
    progress = Progress("step", 60, 20, has_status=True)
    progress.update(10)
    progress.status("loss 2.966")
    progress.close()


def test_a_bar_on_a_terminal_even_of_unknown_size(monkeypatch):
    ours, theirs = pty.openpty()
    with os.fdopen(theirs, "w", encoding="utf-8") as terminal, os.fdopen(ours, "rb", 0) as screen:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            _show()
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += screen.read(4096)
    assert b"50%|" in shown
    assert b"30/60, loss 2.966" in shown


def test_plain_lines_elsewhere(capsys):
    _show()
    assert capsys.readouterr() == ("", "step 30/60  loss 2.966\n")
