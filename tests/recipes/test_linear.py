"""The faster linear layer gives the values and gradients of torch's own, on any CPU."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from acctrain.hf.lora.frozen import _UpcastLinear
from acctrain.hf.packing import linear as faster
from acctrain.hf.packing.linear import use_faster_products

pytestmark = pytest.mark.skipif(not faster._is_available(), reason="needs oneDNN")


@pytest.fixture(params=[True, False], ids=["AMD", "Intel"])
def products(request, monkeypatch):
    """The shapes of the weights that oneDNN has been given."""
    seen = []
    product = faster._product
    monkeypatch.setattr(faster, "_mkl_is_held_back", lambda: request.param)
    monkeypatch.setattr(faster, "_product", lambda *tensors: seen.append(tensors[1].shape) or product(*tensors))
    return seen


def twins(bias=True, inplace=True):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(256, 300, bias), nn.ReLU(inplace), nn.Linear(300, 256, bias))
    ours = copy.deepcopy(plain)
    use_faster_products(ours)
    return ours, plain


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(256,), (1, 256), (0, 256), (300, 256), (3, 101, 256), (2, 3, 5, 256)])
def test_values_and_gradients_are_those_of_torch(products, shape, bias):
    def gradients(model):
        torch.manual_seed(1)
        inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
        output = model(inputs)
        return output, *torch.autograd.grad(output.tanh().sum(), [inputs, *model.parameters()])

    close(*map(gradients, twins(bias)))
    assert bool(products) == (faster._mkl_is_held_back() and 0 not in shape)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_penalty_on_gradients_recomputation_and_per_example_gradients_work(products):
    inputs = torch.randn(4, 2, 256, requires_grad=True)

    def penalty(model):
        (slope,) = torch.autograd.grad(model(inputs).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    def recomputed(model):
        model[0].weight.requires_grad_(False)
        return torch.autograd.grad(checkpoint(model, inputs, use_reentrant=False).sum(), [inputs, model[2].weight])

    def per_example(model):
        def loss(weights, one):
            return torch.func.functional_call(model, weights, one).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), inputs)

    for compute in (penalty, recomputed, per_example):
        close(*map(compute, twins(inplace=False)))


def test_inference_takes_it_and_autocast_and_exporters_do_not(products):
    ours, plain = twins()
    inputs = torch.randn(5, 256)
    with torch.no_grad():
        with torch.autocast("cpu"):
            assert torch.equal(ours(inputs), plain(inputs))
        assert "mkldnn" not in str(torch.export.export(ours, (inputs,)).graph)
        assert not products
        close(pickle.loads(pickle.dumps(ours))(inputs), plain(inputs))
    assert products == [(300, 256), (256, 300)]


@pytest.mark.parametrize("shape", [(256,), (5, 256), (5, 3, 256)])
def test_a_frozen_layer_s_output_may_be_changed_in_place_and_its_bias_strided(products, shape):
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    weight, bias = torch.randn(300, 256).bfloat16(), torch.randn(600)[::2]
    outputs = _UpcastLinear.apply(inputs, weight, bias, torch.Tensor.float), F.linear(inputs, weight.float(), bias)
    close(*([one.clamp_(-9, 9), *torch.autograd.grad(one.sum(), inputs)] for one in outputs))
    assert products


def test_it_does_without_torch_s_private_product(monkeypatch):
    ours, plain = twins()
    inputs = torch.randn(5, 256)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    monkeypatch.setattr(faster, "_is_available", faster._is_available.__wrapped__)
    with torch.no_grad():
        assert torch.equal(ours(inputs), plain(inputs))
