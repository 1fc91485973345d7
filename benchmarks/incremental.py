"""Six spoken words, then two more, twice: iCaRL beside plain fine-tuning and joint training.

    python -m benchmarks incremental --data DIR

DIR holds speech_commands. Each accuracy is on the test clips of all words so far.
"""

import statistics

import fewfire as ff
from benchmarks.accuracy import add_folders, finished, keyword_run, operations, recurrent_layer
from fewfire.training import Run, load_run, teach
from fewfire.training.incremental.icarl import grown
from fewfire.training.incremental.lesson import teaching_recipe
from fewfire.training.loop.trainer import Trainer, run_epoch
from fewfire.training.report.results import count_operations

WORDS = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go"]
TASKS = [WORDS[6:8], WORDS[8:]]
BUDGET = 600  # A fifth of the training clips. The paper's 2,000 would hold nearly all of the old ones.
CELLS = {"lstm": None, "delta-lstm": 0.1}


def icarl(run, **changes):
    for words in TASKS:
        out = run.folder.with_name(
            "_".join([run.folder.name, *words, *(f"{k}={v}" for k, v in changes.items())])
        )
        done = (out / "report.html").exists()
        run = load_run(out) if done else teach(run, out=out, classes=words, budget=BUDGET, changes=changes)
        yield run.metrics["test_accuracy"], recurrent_layer(run)


def fine_tuning(run):
    """Trains on the new words alone."""
    for words in TASKS:
        recipe = teaching_recipe(run.recipe, {}).replace({"classes": [*run.classes, *words]})
        splits = ff.data.load(recipe.data, recipe.path)
        new = splits.train.subset((splits.train.labels >= len(run.classes)).nonzero()[:, 0])
        trainer = Trainer(recipe, grown(run.model, recipe))
        for epoch in range(recipe.train.epochs):
            run_epoch(trainer, new, epoch)
        run = Run(run.folder, recipe, trainer.model)
        yield (
            run.evaluate(splits.test).accuracy,
            next(iter(count_operations(run, splits.validation).to_dict().values())),
        )


add_arguments = add_folders


def run(arguments, output):
    shares = dict.fromkeys(["6 words", "8 words", "10 words"], ".1%")
    add = output.table({"Method": "", "Cell": "", **shares, "Operations": ",.0f"})
    for cell, threshold in CELLS.items():
        first, eight = (finished(arguments, "speech-commands", cell=cell, classes=WORDS[:n]) for n in (6, 8))
        joint = (eight, keyword_run(arguments, cell, threshold))
        methods = {
            "iCaRL, batch 32": icarl(first),
            "iCaRL, batch 1": icarl(first, batch_size=1, epochs=3),
            "fine-tuning": fine_tuning(first),
            "joint training": ((run.metrics["test_accuracy"], recurrent_layer(run)) for run in joint),
        }
        if threshold is None:  # The dense LSTM is slow at batch 1, and its count is the same.
            del methods["iCaRL, batch 1"]
        for name, tasks in methods.items():
            scores, layers = zip(*tasks, strict=True)
            count = statistics.mean(
                operations(layer, "forward") + operations(layer, "backward") for layer in layers
            )
            add(name, cell, first.metrics["test_accuracy"], *scores, count)
