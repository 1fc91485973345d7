"""Recipes, the training loop, saved runs and incremental learning."""

from fewfire.training import plots
from fewfire.training._loop import train
from fewfire.training._models import build_model
from fewfire.training._recipe import RECIPES, Recipe
from fewfire.training._run import Evaluation, Run, load_run

__all__ = ["RECIPES", "Evaluation", "Recipe", "Run", "build_model", "load_run", "plots", "train"]
