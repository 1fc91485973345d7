"""Searches a recipe's settings with Optuna, which stops the trials that fall behind.

pip install optuna
python examples/optuna_search.py digits --trials 20 --epochs 10
"""

import argparse
from pathlib import Path

import optuna

import fewfire as ff


def search(recipe, out, trials):
    def objective(trial):
        changes = {
            "train.learning_rate": trial.suggest_float("learning_rate", 1e-4, 3e-2, log=True),
            "model.dropout": trial.suggest_float("dropout", 0, 0.4),
        }

        def prune_if_behind(entry):
            trial.report(entry["validation_loss"], entry["epoch"])
            if trial.should_prune():
                raise optuna.TrialPruned  # Returning True would stop the run too, but then also test it.

        run = ff.training.train(
            recipe, out / f"trial-{trial.number}", changes=changes, callback=prune_if_behind
        )
        return run.metrics["validation_loss"]  # The test figures must not steer the search.

    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0), pruner=optuna.pruners.MedianPruner(n_startup_trials=2)
    )
    study.optimize(objective, trials, catch=FloatingPointError)  # A trial that diverges ends only itself.
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", nargs="?", default="digits")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/search"))
    arguments = parser.parse_args()
    recipe = ff.training.Recipe.read(arguments.recipe).replace({"epochs": arguments.epochs})
    best = search(recipe, arguments.out, arguments.trials).best_trial
    run = ff.training.load_run(arguments.out / f"trial-{best.number}")
    print(f"{run.folder} is best, with {best.params}; on the test data: {run.evaluate().metrics}")
