"""Progress and logs, on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

# Markup is off because class and file names pass through here, and must stay text.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Show a bar with the time left. Without a terminal, print a line at every 10% instead."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as bar:
        task = bar.add_task(description, total=total)
        state = bar.tasks[0]

        def advance(amount: float) -> None:
            before = state.percentage // 10
            bar.advance(task, amount)
            if bar.disable and state.percentage // 10 > before and (state.elapsed or 0) > 2 and state.time_remaining:
                minutes, seconds = divmod(int(state.time_remaining), 60)
                console.print(f"{description}: {state.percentage:.0f}%, {minutes}:{seconds:02} left")

        yield advance
