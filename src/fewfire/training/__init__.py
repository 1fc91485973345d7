"""Recipes, the training loop, saved runs and incremental learning."""

from fewfire.training import plots
from fewfire.training._icarl import ICaRL
from fewfire.training._loop import train
from fewfire.training._models import build_model
from fewfire.training._recipe import RECIPES, Recipe
from fewfire.training._run import Evaluation, Run, load_run
from fewfire.training._starter import propose_recipe
from fewfire.training._teach import teach

__all__ = [
    "RECIPES",
    "Evaluation",
    "ICaRL",
    "Recipe",
    "Run",
    "build_model",
    "load_run",
    "plots",
    "propose_recipe",
    "teach",
    "train",
]
