import numpy as np
import pytest
import torch

from fewfire.deploy import Stream, to_onnx
from tests.deploy import models

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run(path, x):
    """x is `[steps, batch, inputs]`."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, found = onnxruntime.InferenceSession(path, options), []
    state = np.zeros((x.shape[1], session.get_inputs()[1].shape[1]), np.float32)
    for frame in x:
        y, state = session.run(["output", "next_state"], {"input": frame, "state": state})
        found.append(y)
    return np.array(found)


@pytest.mark.parametrize("name", models.BUILDERS)
def test_onnx_runtime_gives_the_models_outputs_for_each_sample_of_a_batch(tmp_path, name):
    model, x, expected = models.case(name)
    to_onnx(model, tmp_path / "step.onnx")
    found, stream = run(tmp_path / "step.onnx", np.stack([x[::-1], x], 1)), Stream(model)
    models.assert_equal(found[:, 1], expected)
    models.assert_equal(found[:, 0], np.array([stream.step(frame) for frame in x[::-1]]))


def test_a_model_without_state_has_an_empty_one_and_a_file_is_replaced_only_on_request(tmp_path):
    model, x, path = torch.nn.Linear(3, 2), torch.randn(8, 1, 3), tmp_path / "step.onnx"
    path.write_text("mine")
    with pytest.raises(FileExistsError):
        to_onnx(model, path)
    assert path.read_text() == "mine"
    to_onnx(model, path, overwrite=True)
    models.assert_equal(run(path, x.numpy()), model(x).detach().numpy())
