"""The engines' results as tables."""

from rich import box
from rich.console import Console
from rich.table import Table

from sennit.bench.engine import trace
from sennit.bench.engine.results import Results


def show(results: Results, console: Console) -> None:
    console.print(f"{results.title}\n{results.machine}", soft_wrap=True)
    if results.timed:
        console.print(
            "Milliseconds in a decode step's graph, by its critical path, and in all of a prefill's kernels. "
            "The gain is on the fastest stock engine.",
            soft_wrap=True,
        )
        for place in range(len(results.timed[0].steps)):
            console.print(_table(results, place))
    for run in results.runs:
        if run.failure:
            console.print(f"{run.setup} failed: {run.failure}", soft_wrap=True)
        elif run.accuracy and results.reference:
            console.print(
                f"{run.setup}: log-probabilities are {run.accuracy.distance(results.reference):.4f} from "
                f"stock's, and {run.accuracy.noise:.4f} from its own in another batch.",
                soft_wrap=True,
            )


def _table(results: Results, place: int) -> Table:
    steps, stock = [run.steps[place] for run in results.timed], results.fastest_stock(place)
    table = Table(str(steps[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    for run in results.timed:
        table.add_column(str(run.setup), justify="right")
    spent = [step.milliseconds() for step in steps]
    for category in trace.CATEGORIES:
        if any(each[category] for each in spent):
            table.add_row(category, *(f"{each[category]:.3f}" for each in spent))
    table.add_section()
    table.add_row("in all", *(f"{step.microseconds / 1e3:.3f}" for step in steps))
    if stock:
        table.add_row("gain", *(f"{stock.microseconds / step.microseconds:.2f}x" for step in steps))
    table.add_row("launches", *(str(step.launches) for step in steps))
    return table
