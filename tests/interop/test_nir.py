import sys

import nir
import numpy as np
import pytest
import snntorch as snn
import torch

import fewfire as ff
from fewfire.interop import from_nir, from_snntorch, to_nir

DT = 1e-3

pytestmark = pytest.mark.filterwarnings("ignore::fewfire.FallbackWarning")


def dense(y):
    return (y.to_dense() if isinstance(y, ff.Events) else y).detach()


def euler(graph, order, x, dt):
    """NIR's equations, stepped in NumPy, for a chain of the nodes in `order`."""
    v, i, fired = (dict.fromkeys(order, 0.0) for _ in range(3))
    outputs = []
    for value in x:
        for name in order:
            node = graph.nodes[name]
            if hasattr(node, "weight"):
                value = value @ node.weight.T + getattr(node, "bias", 0)
                continue
            if isinstance(node, nir.Scale):
                value = value * node.scale
                continue
            for source, target in graph.edges:
                if target == name and (name, source) in graph.edges:
                    back = graph.nodes[source]
                    value = value + (fired[name] + 0 * value) @ back.weight.T + getattr(back, "bias", 0)
            if hasattr(node, "tau_syn"):
                value = i[name] = i[name] + dt / node.tau_syn * (node.w_in * value - i[name])
            if hasattr(node, "v_leak"):
                tau = node.tau if hasattr(node, "tau") else node.tau_mem
                value = v[name] = v[name] + dt / tau * (node.v_leak - v[name] + node.r * value)
            else:
                value = v[name] = v[name] + dt * node.r * value
            if hasattr(node, "v_threshold"):
                value = fired[name] = (v[name] > node.v_threshold) * 1.0
                v[name] = np.where(value, node.v_reset, v[name])
        outputs.append(value)
    return np.stack(outputs)


def spikes_in(width, steps=40, dtype=torch.float64):
    return (torch.rand(steps, 3, width) < 0.3).to(dtype)


MODELS = {
    "lif": lambda: [ff.nn.LIF(8, 12, reset="zero", learn=True, bias=True), ff.nn.LIF(12, 5, reset="zero")],
    "recurrent": lambda: [ff.nn.LIF(8, 12, reset="zero", beta=torch.rand(12), recurrent=True, dropout=0.5)],
    "cuba": lambda: [ff.nn.CubaLIF(8, 12, reset="zero", recurrent=True, threshold=torch.rand(12) + 0.5)],
    "if": lambda: [ff.nn.LIF(8, 12, reset="zero", beta=1.0), ff.nn.Readout(12, 4, reduce="none", beta=1.0)],
    "currents": lambda: [torch.nn.Linear(8, 12), ff.nn.LIF(None, 12, reset="zero", threshold=0.3, bias=True)],
    "readout": lambda: [
        ff.nn.LIF(8, 12, reset="zero", beta=0.0),
        ff.nn.Readout(12, 4, reduce="none", bias=True),
    ],
}


def model_of(name):
    model = ff.nn.Sequential(*MODELS[name]()).eval()
    for module in model:
        if module.bias is not None:
            torch.nn.init.uniform_(module.bias, 0, 0.1)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_export_write_read_import_gives_the_same_spikes(tmp_path, name):
    model, x = model_of(name), spikes_in(8, dtype=torch.float32)
    to_nir(model, tmp_path / "model.nir", dt=DT)
    with ff.backend("reference"):
        expected, restored = dense(model(x)[0]), from_nir(tmp_path / "model.nir")
        assert expected.any() and torch.equal(dense(restored(x)[0]), expected)
    assert all(parameter.requires_grad for parameter in restored.parameters())
    assert [path.name for path in tmp_path.iterdir()] == ["model.nir"]


@pytest.mark.parametrize("name", MODELS)
def test_an_exported_graph_means_the_model_to_other_simulators(name):
    model, x = model_of(name).double(), spikes_in(8)
    graph = to_nir(model, dt=DT)
    order = [name for name in graph.nodes if name[0].isdigit() and not name.endswith("recurrent")]
    np.testing.assert_allclose(euler(graph, order, x.numpy(), DT), dense(model(x)[0]), atol=1e-9)


def test_a_reduction_over_time_comes_back(tmp_path):
    model = ff.nn.Sequential(ff.nn.LIF(8, 12, reset="zero"), ff.nn.Readout(12, 4, reduce="max"))
    to_nir(ff.nn.Checkpointed(model, "standard"), tmp_path / "model.nir", dt=DT)
    assert from_nir(tmp_path / "model.nir")[1].reduce == "max"


def test_a_convolutional_model_goes_from_snntorch_through_nir(tmp_path, float64):
    neuron = snn.Leaky(0.9, 0.2, reset_mechanism="zero", learn_beta=True)
    layers = torch.nn.Conv2d(2, 3, 3, padding=1), neuron, torch.nn.AvgPool2d(2), torch.nn.Flatten()
    model, x = from_snntorch(layers, torch.nn.Linear(18, 4), shape=(2, 4, 6)), spikes_in(48)
    to_nir(model, tmp_path / "model.nir", dt=DT)
    expected = model(x)[0]
    assert expected.std(0).min() > 0
    torch.testing.assert_close(from_nir(tmp_path / "model.nir")(x)[0], expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.nn.LIF(4, 4), "subtractive reset"),
        (lambda: ff.nn.CubaLIF(4, 4), "subtractive reset"),
        (lambda: ff.nn.ALIF(4, 4, reset="zero"), "adaptation"),
        (lambda: ff.nn.AdLIF(4, 4), "adaptation"),
        (lambda: ff.nn.LIF(4, 4, reset="zero", cap=2), "a cap"),
        (lambda: ff.nn.LIF(4, 2, reset="zero", beta=torch.tensor([0.5, 1])), "infinite time constant"),
        (lambda: ff.nn.EGRU(4, 4), "no neuron that equals"),
        (lambda: ff.nn.DeltaLSTM(4, 4), "no such node"),
        (lambda: torch.nn.ReLU(), "no such node"),
    ],
)
def test_what_nir_cannot_express_raises(tmp_path, make, message):
    with pytest.raises(ValueError, match=f"cannot export module 1, .*{message}"):
        to_nir(ff.nn.Sequential(torch.nn.Linear(3, 4), make()), tmp_path / "model.nir", dt=DT)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("place", ["", "0"])
def test_a_model_with_forward_hooks_is_not_exported(place):
    model = model_of("lif")
    model.get_submodule(place).register_forward_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"cannot export (the model|module 0), .*hooks"):
        to_nir(model, dt=DT)


def test_a_kernel_that_is_not_square_is_exported_only_where_nir_sizes_it_rightly(float64):
    with pytest.raises(
        ValueError, match=r"module 0, .*as if its kernel were square, and this one is \[3, 1\]"
    ):
        to_nir(from_snntorch(torch.nn.Conv2d(2, 3, (3, 1)), shape=(2, 4, 6)), dt=DT)
    model, x = from_snntorch(torch.nn.Conv2d(2, 3, (3, 1), padding="same"), shape=(2, 4, 6)), spikes_in(48)
    torch.testing.assert_close(from_nir(to_nir(model, dt=DT))(x)[0], model(x)[0])


def any_node(kind, random, size=6):
    def draw(low, high):
        return random.uniform(low, high, size)

    fields = {"r": draw(2, 5) / (10 * DT if kind in ("IF", "I") else 1)}
    if "L" in kind:
        fields |= {"v_leak": draw(-0.2, 0.4), "tau_mem" if "Cuba" in kind else "tau": draw(2, 9) * DT}
    if "Cuba" in kind:
        fields |= {"tau_syn": draw(1, 5) * DT, "w_in": draw(1, 2)}
    if kind.endswith("F"):
        fields |= {"v_threshold": draw(-0.1, 1), "v_reset": draw(-0.5, -0.2)}
    return getattr(nir, kind)(**fields)


def graph_of(nodes, loops=(), size=6):
    nodes = {"input": nir.Input(np.array([size])), **nodes, "output": nir.Output(np.array([6]))}
    edges = list(zip(list(nodes), list(nodes)[1:], strict=False))
    for name, node in loops:
        nodes[f"{name}_back"] = node
        edges += [(name, f"{name}_back"), (f"{name}_back", name)]
    return nir.NIRGraph(nodes, edges)


@pytest.mark.parametrize("kind", ["LIF", "CubaLIF", "IF", "LI", "CubaLI", "I"])
@pytest.mark.parametrize("weighted", [True, False])
def test_imported_neurons_follow_the_equations(float64, kind, weighted):
    random, x = np.random.default_rng(0), spikes_in(6)
    back, forth = (nir.Affine(random.normal(0.1, 0.4, (6, 6)), random.normal(0, 0.1, 6)) for _ in range(2))
    nodes = {"a": forth if weighted else nir.Scale(random.uniform(1, 2, 6)), "b": any_node(kind, random)}
    graph = graph_of(nodes, [("b", back)] if kind.endswith("F") else [])
    expected, model = euler(graph, "ab", x.numpy(), DT), from_nir(graph, DT)
    assert expected.std() > 0.1
    for each in model, from_nir(to_nir(model, dt=DT)), from_nir(graph_of({"inner": graph}), DT):
        np.testing.assert_allclose(dense(each(x)[0]), expected, atol=1e-9)


@pytest.mark.parametrize("size", [1, 6])
@pytest.mark.parametrize("padded", ["input", "b", "output"])
def test_axes_of_length_one_are_ignored(tmp_path, float64, size, padded):
    def graph(padded, outputs=size):
        def shape(name, size):
            return [1, 1, size] if name == padded else [size]

        neurons = any_node("LIF", np.random.default_rng(0), shape("b", size))
        nodes = {"input": nir.Input(np.array(shape("input", 6))), "a": nir.Linear(np.ones((size, 6)) / 4)}
        nodes |= {"b": neurons, "output": nir.Output(np.array(shape("output", outputs)))}
        return nir.NIRGraph(nodes, [("input", "a"), ("a", "b"), ("b", "output")], type_check=False)

    x = spikes_in(6)
    expected = euler(graph(None), "ab", x.numpy(), DT)
    nir.write(tmp_path / "a.nir", graph(padded))
    assert expected.any() and np.array_equal(dense(from_nir(tmp_path / "a.nir", DT)(x)[0]), expected)
    nir.write(tmp_path / "a.nir", graph(padded, outputs=4))
    with pytest.raises(ValueError, match=r"Output node 'output': it takes inputs of shape .*4\], and gets"):
        from_nir(tmp_path / "a.nir", DT)


def test_neurons_of_another_size_are_refused():
    neurons = nir.IF(r=np.ones(5), v_threshold=np.ones(5))
    with pytest.raises(ValueError, match=r"IF node 'if': it takes inputs of shape \[5\], and gets \[6\]"):
        from_nir(nir.NIRGraph.from_list(nir.Linear(np.eye(6)), neurons, type_check=False), DT)


def test_a_1d_convolution_follows_its_definition(float64):
    weight, bias, x = np.random.default_rng(0).normal(size=(2, 3, 2)), np.array([1.0, -1.0]), spikes_in(18)
    nodes = nir.Conv1d(6, weight, 2, 0, 1, 1, bias), nir.Flatten({"input": np.array([2, 3])}, 0, -1)
    expected = np.einsum("tbcpk,ock->tbop", x.view(40, 3, 3, 3, 2), weight) + bias[:, None]
    y, _ = from_nir(nir.NIRGraph.from_list(*nodes), DT)(x)
    np.testing.assert_allclose(dense(y), expected.reshape(40, 3, 6), atol=1e-12)


def test_graphs_that_cannot_be_imported_raise(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    good = graph_of({"a": nir.Linear(np.eye(6)), "b": any_node("LIF", random)})
    skipping = nir.NIRGraph(good.nodes, [*good.edges, ("input", "b")])
    (tmp_path / "text.nir").write_text("not a graph")
    for graph, dt, message in [
        (good, None, "expected dt"),
        (good, 1.0, "LIF node 'b': its tau .* is shorter than a step"),
        (skipping, DT, "branches, joins or ends at 'input'"),
        (graph_of({"a": nir.Delay(np.full(6, 9.0))}), DT, "Delay node 'a': .* to 4,096, got 9000"),
        (graph_of({"a": nir.Delay(-np.ones(6))}), DT, "Delay node 'a': its delay of -1 is negative"),
        (graph_of({"a": nir.Threshold(np.ones(6))}), DT, "Threshold node 'a'"),
        (graph_of({"a": nir.Linear(np.full((6, 6), np.nan))}), DT, "not finite"),
        (tmp_path / "text.nir", DT, "text.nir cannot be read"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_nir(graph, dt)
    monkeypatch.setitem(sys.modules, "nir", None)
    with pytest.raises(ImportError, match=r"fewfire\[nir\]"):
        from_nir(tmp_path / "text.nir", DT)


@pytest.mark.realdata
def test_the_published_lif_trace(real_data):
    (layer,) = from_nir(real_data / "nir/lif_norse.nir", dt=1e-4)
    norse, exact = (
        np.loadtxt(real_data / f"nir/lif_{name}.csv", delimiter=",") for name in ("norse", "exact")
    )
    with ff.backend("reference"):
        spikes, traces, _ = layer.trace(torch.tensor(norse[:, 0], dtype=torch.float32).view(-1, 1, 1))
    spikes = dense(spikes).flatten()
    assert spikes.tolist() == norse[:, 2].tolist() == exact[:, 2].tolist() and spikes.sum() == 4
    np.testing.assert_allclose(dense(traces["u"]).flatten() * (1 - spikes), norse[:, 1], atol=1e-6)


@pytest.mark.realdata
def test_the_published_braille_graph(real_data, float64):
    path = real_data / "nir/braille_noDelay_bias_zero.nir"
    model, x = from_nir(path, dt=1e-4), spikes_in(12, 256) * spikes_in(12, 256)
    assert [type(layer) for layer in model] == [ff.nn.CubaLIF] * 2 and model[0].recurrent_weight.shape == (
        38,
        38,
    )
    expected = euler(nir.read(path), ["fc1", "lif1.lif", "fc2", "lif2"], x.numpy(), 1e-4)
    assert expected.sum() > 100
    np.testing.assert_array_equal(dense(model(x)[0]), expected)


@pytest.mark.realdata
def test_the_published_cnn_on_nmnist(real_data):
    model = from_nir(real_data / "nir/cnn_sinabs.nir", dt=1)
    test = ff.data.load(ff.data.Settings.of("nmnist", dt=0.001), real_data, only=["test"]).test
    assert all(isinstance(module, ff.nn.Layer | ff.nn.AvgPool2d) for module in model) and len(model) == 7
    correct = 0
    with torch.no_grad():
        for indices in torch.arange(len(test)).split(10):
            x, lengths, labels = test.batch(indices)
            correct += int((model(x, lengths=lengths)[0].sum(0).argmax(1) == labels).sum())
    print(f"{correct} of {len(test)} correct")
    assert correct == len(test) == 100


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(OSError, match=r"cannot write .*model\.nir"):
        ff.interop.to_nir(ff.nn.LIF(2, 2, reset="zero"), tmp_path / "absent/model.nir", dt=1e-3)


def test_a_nir_without_a_reset_potential_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(nir, "LIF", nir.LI)  # Which has the fields of the LIF of NIR 1.0.5, but a threshold.
    with pytest.raises(ImportError, match="NIR is too old"):
        ff.interop.to_nir(ff.nn.LIF(2, 2), dt=1e-3)
