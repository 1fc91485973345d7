"""How batches become updates."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfire import nn
from fewfire.data import Batch, Samples
from fewfire.surrogate import Cutoff
from fewfire.tasks import Score
from fewfire.training.loop import delays, health, penalties, transfer
from fewfire.training.loop.optimizer import (
    Optimizer,
    clip,
    flatten_state,
    gradient_norm,
    learning_rate,
    restore_state,
)
from fewfire.training.recipes.models import to_device, within_memory
from fewfire.training.recipes.recipe import Recipe
from fewfire.training.runs.evaluation import score_within_memory
from fewfire.training.runs.storage import Tensors

BAR_DELAY = 1.0  # Seconds. A shorter epoch shows no progress bar, which would only flicker.


class Trainer:
    """Trains in one process.

    A subclass can spread the work over several. Each then runs the same loop with the same seeds, and so
    calls these methods in the same order with the same arguments.
    """

    @staticmethod
    def leads() -> bool:
        """Whether this process validates, saves and prints."""
        return True

    def __init__(self, recipe: Recipe, model: nn.Sequential) -> None:
        self.recipe, self.model = recipe, model
        self.task = recipe.task_for(training=True)
        transfer.freeze(model, recipe)
        self.network = within_memory(model, recipe)
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())  # Those that this process holds.
        self.optimizer = Optimizer(model.parameters(), recipe.train, delays.parameters_of(model))
        self.delay_pace = delays.pace(recipe.train)  # Their learning rate, as a multiple of the weights'.
        self.totals = Score()  # Of this epoch so far, with the penalties in its loss.
        self.penalizes = any(getattr(module, "track_activity", False) for module in model.modules())

    def share(self, indices: Sequence[int]) -> Sequence[int]:
        """The samples of a batch that this process loads; at least one."""
        return indices

    def step(self, batch: Batch, indices: Sequence[int], learning_rate: float) -> None:
        """One update. `indices` are those of the whole batch, and `batch` holds this process's share."""
        self.optimizer.zero_grad()
        score, state = self.run(batch, indices)
        loss = score.mean + self.penalty(state)
        loss.backward()
        self.count(score, loss)
        self.update(batch, learning_rate)

    def drain(self) -> Score:
        """Ends an epoch: finishes all work, and leaves the whole weights in the leader's `model`."""
        totals, self.totals = self.totals, Score()
        return totals

    def state(self) -> Tensors:
        """What a resumed run needs besides the weights. Called after `drain`; the leader's is saved."""
        return flatten_state([self.optimizer], self.parameters)

    def load_state(self, tensors: Tensors) -> None:
        restore_state([self.optimizer], self.parameters, tensors)

    def check_same_data(self, fingerprint: str) -> None:
        """Raises unless every process has read the same recordings."""

    def agree(self, stop: bool) -> bool:
        """The leader's decision to end the run early, in every process."""
        return stop

    def run(self, batch: Batch, indices: Sequence[int]) -> tuple[Score, Any]:
        """The forward pass: the batch's score, and the model's final state."""
        if self.task.setup.per_step and self.recipe.train.memory:
            return score_within_memory(self.network, self.task, batch)
        outputs, state = self.network(batch.x, lengths=batch.lengths)
        return self.score(outputs, batch.labels, indices), state

    def score(self, outputs: Tensor, targets: Tensor, indices: Sequence[int]) -> Score:
        return self.task.score(outputs, targets)

    def penalty(self, state: Any) -> Tensor | float:
        return penalties.penalty(state, self.recipe.train) if self.penalizes else 0.0

    def count(self, score: Score, loss: Tensor) -> None:
        """`loss` is the score's mean, with any penalty."""
        self.totals += Score(loss.detach().cpu().double() * score.weight, score.weight, score.tally)

    def gradient_norm(self) -> Tensor:
        return gradient_norm(self.parameters.values())

    def blame(self, batch: Batch) -> str:
        """Says where the numbers stop being finite."""
        return health.blame(self.model, batch)

    def update(self, batch: Batch, learning_rate: float) -> None:
        """Clips and applies the gradient, unless it or the loss is not finite."""
        norm = self.gradient_norm()
        if not math.isfinite((loss := self.totals.loss.item()) + norm.item()):
            what = "gradient" if math.isfinite(loss) else "loss"
            raise FloatingPointError(f"the {what} is not finite: {self.blame(batch)}")
        clip(self.parameters.values(), norm, self.recipe.train)
        self.optimizer.step(learning_rate, self.delay_pace)


def run_epoch(
    trainer: Trainer,
    samples: Samples,
    epoch: int,
    bar: bool = False,
    after_step: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Returns the start of the epoch's entry in a run's history.

    Everything random is a function of the seed and the epoch, so a save needs no generator's state.
    """
    from tqdm import tqdm

    settings, model = trainer.recipe.train, trainer.model
    random = np.random.default_rng([settings.seed, epoch])
    torch.manual_seed(int(random.integers(2**63)))
    order = random.permutation(len(samples)).tolist()
    groups = [order[k : k + settings.batch_size] for k in range(0, len(order), settings.batch_size)]
    device, augmented = torch.device(settings.device), samples.augmented(settings.seed, epoch)
    shares = map(trainer.share, groups)
    # On the CPU a loading thread would take a core from the kernels, which costs more than it hides.
    batches = map(augmented.batch, shares) if device.type == "cpu" else _prefetched(augmented, shares)
    cutoffs: dict[Any, Cutoff] = {
        layer: cut
        for layer in model.modules()
        if settings.anneal and isinstance(cut := getattr(layer, "surrogate", None), Cutoff)
    }
    hidden = None if bar else True  # None hides the bar unless it goes to a terminal.
    transfer.start_training(model, trainer.recipe)
    try:
        with tqdm(groups, f"epoch {epoch + 1}", leave=False, delay=BAR_DELAY, disable=hidden) as shown:
            for update, (indices, batch) in enumerate(zip(shown, batches, strict=True), epoch * len(groups)):
                for layer, cut in cutoffs.items():
                    layer.surrogate = cut.annealed(update)
                rate = learning_rate(settings, update, settings.epochs * len(groups))
                trainer.step(to_device(batch, trainer.recipe), indices, rate)
                after_step()
        totals = trainer.drain()
    finally:
        for layer, cut in cutoffs.items():
            layer.surrogate = cut
    figures = {"loss": totals.loss.item() / totals.weight, **trainer.task.metrics(totals.tally)}
    return {"epoch": epoch + 1, **{f"train_{name}": value for name, value in figures.items()}}


def _prefetched(samples: Samples, groups: Iterable[Sequence[int]]) -> Iterator[Batch]:
    """Builds the next batch on another thread while the present one trains."""
    with ThreadPoolExecutor(1) as loader:
        ready = None
        for indices in groups:
            coming = loader.submit(samples.batch, indices)
            if ready is not None:
                yield ready.result()
            ready = coming
        if ready is not None:
            yield ready.result()
