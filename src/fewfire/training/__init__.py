"""Recipes, the training loop, saved runs and incremental learning."""

from fewfire.training import plots
from fewfire.training._train import train
from fewfire.training.incremental.icarl import ICaRL
from fewfire.training.incremental.lesson import teach
from fewfire.training.loop.planning import ASSUMED_ACTIVITY as ASSUMED_ACTIVITY
from fewfire.training.loop.planning import forecast as forecast
from fewfire.training.recipes.cells import register_cell
from fewfire.training.recipes.connections import register_connection
from fewfire.training.recipes.imports import import_code as import_code
from fewfire.training.recipes.models import build_model
from fewfire.training.recipes.recipe import RECIPES, Recipe
from fewfire.training.recipes.recipe import locate as locate
from fewfire.training.recipes.starter import propose_recipe
from fewfire.training.recipes.task_settings import register_task
from fewfire.training.recipes.toml import assignment as assignment
from fewfire.training.recipes.wiring import outline as outline
from fewfire.training.recipes.wiring import widest as widest
from fewfire.training.runs.evaluation import Evaluation
from fewfire.training.runs.exporting import check_export as check_export
from fewfire.training.runs.exporting import export_nir as export_nir
from fewfire.training.runs.run import Run, load_run
from fewfire.training.sweeps.summary import Sweep
from fewfire.training.sweeps.sweep import sweep

__all__ = [
    "RECIPES",
    "Evaluation",
    "ICaRL",
    "Recipe",
    "Run",
    "Sweep",
    "build_model",
    "load_run",
    "plots",
    "propose_recipe",
    "register_cell",
    "register_connection",
    "register_task",
    "sweep",
    "teach",
    "train",
]
