"""Prompts, notes and progress of the commands that collect inputs. All go to standard error."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import typer

from ardor.cli.terminal import print_warning


@dataclass(frozen=True)
class TerminalInteraction:
    answer: bool | None = None
    """Whether commands may be started; None to ask."""

    def confirm_commands(self, command_lines: Sequence[str]) -> bool:
        print_warning("Listing the tools of these servers starts them on this machine:", "bold")
        for line in command_lines:
            print_warning(f"  {line}".replace("\n", "\\n"), "")
        if self.answer is False:
            print_warning("They are not started.", "")
        if self.answer is not None:
            return self.answer
        try:
            return typer.confirm("Start them?", err=True)
        except typer.Abort as error:
            if isinstance(error.__context__, KeyboardInterrupt):
                raise
            print_warning("\nThere is no input to answer with; pass --yes to start them.")
            return False

    def report_note(self, message: str) -> None:
        print_warning(f"note: {message}")

    @contextmanager
    def track_progress(self, label: str, total: int) -> Iterator[Callable[..., None]]:
        """Show a bar on a terminal, or else one line."""
        if not sys.stderr.isatty():
            print_warning(f"{label}: {total:,}", "")
            yield lambda count=1: None
            return
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(label, total=total)
            yield lambda count=1: progress.advance(task, count)
