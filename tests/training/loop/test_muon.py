import pytest
import torch

from fewfire.training import Recipe, train
from fewfire.training.loop.optimizer import Optimizer
from fewfire.training.recipes.settings import TrainSettings


@pytest.mark.parametrize("shape", [(24, 8), (8, 24), (6, 2, 3, 3)])
def test_it_follows_torchs_muon(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, bias, theirs = start.clone(), torch.zeros(3), start.flatten(1).clone()
    optimizer = Optimizer([ours, bias], TrainSettings(optimizer="muon", weight_decay=0.1))
    peer = torch.optim.Muon([theirs], 0.05, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad, bias.grad = torch.randn(shape), torch.ones(3)
        theirs.grad = ours.grad.flatten(1).clone()
        optimizer.step(0.05)
        peer.step()
    # Torch's iteration runs in bfloat16, which has three digits.
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (theirs - start.flatten(1)).norm()
    assert bias.tolist() == pytest.approx([-0.2] * 3)  # AdamW's steps, for a gradient that never changes.


def test_it_refuses_to_be_split(tmp_path):
    changes = {"optimizer": "muon", "mode": "pipeline", "simulate": True}
    with pytest.raises(ValueError, match="does not combine"):
        train(Recipe.read("digits"), tmp_path / "run", changes=changes)
