"""What a model is trained to do: each task turns outputs and targets into a loss, figures and predictions."""

from fewfire.tasks.classes import Classify, LabelSteps
from fewfire.tasks.regress import Regress
from fewfire.tasks.spot import Spot
from fewfire.tasks.task import Figure, Score, Setup, Task

# The tasks that a recipe can name.
KINDS: dict[str, type[Task]] = {task.kind: task for task in (Classify, LabelSteps, Regress, Spot)}

__all__ = ["Classify", "Figure", "LabelSteps", "Regress", "Score", "Setup", "Spot", "Task"]
