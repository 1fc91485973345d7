"""What the report draws of convolutions and of delays."""

from collections.abc import Mapping

from torch import Tensor

from fewfire import nn
from fewfire.events import Events
from fewfire.training import plots
from fewfire.training.recipes.models import label
from fewfire.training.report.drawing import PLOT, image
from fewfire.training.runs.run import Run


def maps(run: Run, traffic: Mapping[str, Events | Tensor]) -> dict[str, str]:
    """Of each convolutional layer, and of the input if there is one. `traffic` is by the layers' labels."""
    shapes = {
        label(run.model, name): layer.out_shape
        for name, layer in run.model.named_children()
        if isinstance(layer, nn.Layer) and len(layer.out_shape) > 1
    }
    if shapes and len(run.recipe.data.shape) > 1:
        shapes = {"input": run.recipe.data.shape} | shapes
    return {title: image(PLOT, plots.activity_maps, traffic[title], shape) for title, shape in shapes.items()}


def delays(run: Run) -> dict[str, str]:
    return {
        f"{role} of {label(run.model, name)}": image(PLOT, plots.delays, layer, role)
        for name, layer, role, _ in nn.delayed(run.model)
    }
