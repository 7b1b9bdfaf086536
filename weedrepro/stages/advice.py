"""Notebook 07: explain what a run's verdicts apply to, and how to decide the undecided ones."""

from weedrepro.report.text import describe_required_replications, describe_verdict_scope
from weedrepro.stages.results import Results


def question(results: Results) -> str:
    """Return the question that the verdicts in `results` answer."""
    return describe_verdict_scope(results)


def how_to_decide(results: Results) -> str:
    """Return the replications or data needed to decide the undecided arms in `results`, or "" if there are none."""
    return describe_required_replications(results)
