"""Calls gcloud, turns each failure into one message with the remedy, and retries with backoff."""

import itertools
import logging
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from time import sleep
from typing import TypeVar

from attnlab.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")

ATTEMPTS = 5  # about a minute, while the user waits
WATCH_ATTEMPTS = 30  # about two hours, while nobody is looking
_FIRST_DELAY, _LONGEST_DELAY = 5, 300  # seconds


class NotFound(UserError):
    pass


class AlreadyExists(UserError):
    pass


class Temporary(UserError):
    """The same call may work later."""


class Preempted(UserError):
    """The VM must be replaced."""


_SSH_FAILED = 255
_OUTAGE = (
    r"\b(UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED|ABORTED)\b|code['\"]?: (4|10|13|14)\b|"
    r"(HTTPError|HttpError|[Ee]rror|status['\"]?:|code['\"]?:) ['\"]?(429|50[0234])\b|"
    r"[Ii]nternal error|currently unavailable|RATE_LIMIT_EXCEEDED|requests per minute|"
    r"(Connection|Transport|SSL|Proxy)\w*Error|Timeout|timed out|Max retries exceeded"
)
_UNREACHABLE = (
    "A new VM takes a few minutes to accept ssh, so repeat the command. If it lasts, check that "
    "the firewall lets port 22 through."
)
# The first that matches counts.
_FAILURES: list[tuple[str, type[UserError], str]] = [
    ("Reauthentication|invalid_grant", UserError, "Log in with `gcloud auth login`."),
    # gcloud suggests logging in after any failed token refresh, even one that an outage caused.
    ("problem refreshing", Temporary, "Check the network. If it lasts, run `gcloud auth login`."),
    ("auth login|active account selected", UserError, "Log in with `gcloud auth login`."),
    (_OUTAGE, Temporary, "Check the network, or try again later."),
    (r"\[project\]|specify.* project", UserError, "Add --project."),
    (r"\[(compute/)?zone\]|\[--zone\]", UserError, "Add --zone, such as --zone=us-central2-b."),
    (
        "SERVICE_DISABLED|has not been used in project",
        UserError,
        "Run `gcloud services enable tpu.googleapis.com` for the project.",
    ),
    (
        "[Qq]uota (limit|exceeded|'.*' (exceeded|exhausted))",
        UserError,
        "Ask for quota in the Cloud console, or choose another --zone or --accelerator_type. Spot "
        "VMs have a quota of their own.",
    ),
    (
        "capacity|[Ss]tockout|RESOURCE_EXHAUSTED",
        Temporary,
        "Try again later, or in another --zone.",
    ),
    ("ALREADY_EXISTS", AlreadyExists, "Repeat the command to use it."),
    ("NOT_FOUND|was not found", NotFound, "Check --name, --zone and --project."),
    ("PREEMPTED|TERMINATED", Preempted, "Launch again: that replaces the VM and resumes."),
    ("PERMISSION_DENIED", UserError, "Check --project and --zone, and your TPU Admin role there."),
    ("INVALID_ARGUMENT", UserError, "Check that the --zone offers this --accelerator_type."),
    ("SSH agent", UserError, "Start ssh-agent, and run `ssh-add ~/.ssh/google_compute_engine`."),
    (r"return code \[255\]", Temporary, _UNREACHABLE),
    ("has state|when state is|maintenance", Temporary, "Try again later."),
]


def run(command: Sequence[str], folder: Path | None = None) -> str:
    """Runs a command without a shell, and returns its standard output."""
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    except FileNotFoundError:
        raise UserError(
            "gcloud is not installed. Get it from https://cloud.google.com/sdk/docs/install, and "
            "run `gcloud auth login`."
        ) from None
    if done.returncode:
        raise _failure(done)
    return done.stdout


def retry(step: Callable[[], T], attempts: int | None = ATTEMPTS) -> T:
    """Repeats a step after each temporary failure, for ever if `attempts` is None.

    A call that failed may have taken effect, so the step must be safe to repeat.
    """
    delay = _FIRST_DELAY
    for _ in itertools.count() if attempts is None else range(attempts - 1):
        try:
            return step()
        except Temporary as error:
            log.warning("Retrying in %d seconds, after this: %s", delay, error)
        sleep(delay)
        delay = min(2 * delay, _LONGEST_DELAY)
    return step()


def _failure(done: subprocess.CompletedProcess[str]) -> UserError:
    gcloud_error = re.search(r"ERROR: (?:\(gcloud\S*\) |(?=gcloud))(.*)", done.stderr, re.DOTALL)
    if (
        gcloud_error is None and done.returncode == _SSH_FAILED
    ):  # all that gcloud tells of several workers
        return Temporary(f"ssh cannot reach every worker. {_UNREACHABLE}")
    if gcloud_error is None:
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        last = "\n  ".join(lines[-25:])
        return UserError(f"A command failed on the VM. Mend the cause, and repeat it:\n  {last}")
    text = " ".join(gcloud_error[1].split())
    quoted = f"gcloud failed: {text[:300].rstrip('.')}."
    for pattern, kind, remedy in _FAILURES:
        if re.search(pattern, text):
            return kind(f"{quoted} {remedy}")
    return UserError(f"{quoted} --dry_run prints the commands, to try them by hand.")
