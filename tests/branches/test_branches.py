"""ParallelBranches against the plain loop over a copy of the same modules."""

import copy
import os
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from acctrain import ParallelBranches, UsageError


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gain = nn.GRUCell(4, 4), 1.0

    def forward(self, x, state=None, *, scale=1.0):
        self.pid = os.getpid()
        for step in x:
            state = self.cell(step, state)
        return state * scale * self.gain


class Lambda(nn.Module):
    """A branch whose forward is `function(module, *args)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args):
        self.pid = os.getpid()
        return self.function(self, *args)


class Loop(nn.ModuleList):
    def forward(self, *args, **kwargs):
        return [module(*args, **kwargs) for module in self]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pair(modules, workers=2):
    return ParallelBranches(modules, workers=workers), Loop(copy.deepcopy(modules))


def scans():
    return [Scan() for _ in range(3)]


def pids(branches):
    """The processes other than this one in which the branches last ran."""
    return {branch.pid for branch in branches} - {os.getpid()}


def step(model, x):
    outputs = model(x)
    sum(output.square().sum() * (i + 1) for i, output in enumerate(outputs)).backward()
    return outputs


def assert_same(ours, loop, work=step, *, parallel=True):
    """Compare what `work` returns, the gradients of the input and the parameters, and the buffers."""
    x, seen = torch.randn(3, 4, 4), []
    for model in (ours, loop):
        model.zero_grad()
        leaf = x.clone().requires_grad_()
        seen.append((work(model, leaf * 1), leaf.grad, [p.grad for p in model.parameters()], model.state_dict()))
    assert_close(*seen)
    assert len(pids(ours)) == (2 if parallel else 0)


def test_outputs_and_gradients_with_tied_and_frozen_weights():
    modules = scans()
    modules[1].cell.weight_hh = modules[2].cell.weight_hh = modules[0].cell.weight_hh
    modules[1].cell.bias_ih.requires_grad_(False)
    assert_same(*pair(modules))


def two_forwards(model, x):
    first, second = model(x), model(x.flip(0))
    sum((a * b).sum() for a, b in zip(first, second, strict=True)).backward()


def fed_back(model, x):
    return step(model, torch.stack(model(x)))


def one_output_used(model, x):
    model(x)[2].relu_().sum().backward()


def a_backward_for_each_output(model, x):
    for output in model(x.detach()):
        output.sum().backward()


def retained_graph(model, x):
    loss = sum(model(x)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def extra_arguments(model, x):
    sum(model(x[:, ::2], x[0, :2].t().contiguous().t(), scale=x.mean())).sum().backward()
    return model(x, scale=3)


def no_grad(model, x):
    with torch.inference_mode():
        first = model(x)
    with torch.no_grad():
        second = model(x)
    assert not any(output.requires_grad for output in first + second)
    return first, second, step(model, x)


def weights_changed_without_a_trace(model, x):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    step(model, x.detach())
    optimizer.step()
    model[0].cell.weight_ih.data.mul_(2)
    model[1].cell.weight_ih.data = torch.ones(12, 4)
    model[2].gain = 0.5
    return step(model, x)


def replaced_between_forward_and_backward(model, x):
    first = model(x)
    model[1].cell = copy.deepcopy(model[0].cell)
    model.append(copy.deepcopy(model[2]))
    (sum(first) + sum(model(x))).sum().backward()


def parameter_hook(model, x):
    model[0].cell.weight_ih.register_hook(lambda gradient: gradient * 2)
    step(model, x)


def converted(model, x):
    model(x)
    return step(model.double(), x.double())


def checkpointed(model, x):
    sum(torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)).sum().backward()


@pytest.mark.parametrize(
    "work",
    [
        two_forwards,
        fed_back,
        one_output_used,
        a_backward_for_each_output,
        retained_graph,
        extra_arguments,
        no_grad,
        weights_changed_without_a_trace,
        replaced_between_forward_and_backward,
        parameter_hook,
        converted,
        checkpointed,
    ],
)
def test_equals_the_loop(work):
    assert_same(*pair(scans()), work)


def test_nested_outputs_and_sparse_gradients():
    def branch(m, x):
        rows = m.table(torch.tensor([1, 3]))
        return {"x": x, "pair": (m.rnn(x)[0], x.argmax(-1)), "rows": rows, "empty": x[:0], "none": None}

    def work(model, x):
        outputs = model(x)
        assert outputs[0]["x"] is x
        sum(output["pair"][0].sum() + output["rows"].sum() for output in outputs).backward()
        return outputs

    assert_same(*pair([Lambda(branch, table=nn.Embedding(5, 4, sparse=True), rnn=nn.LSTM(4, 4)) for _ in "ab"]), work)


def test_autocast_follows_the_caller():
    def work(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            low = model(x.detach())
        assert low[0].dtype == torch.bfloat16
        sum(low).sum().backward()
        return low, step(model, x)

    assert_same(*pair([Lambda(lambda m, x: m.linear(x)) for _ in "ab"]), work)


def test_buffers_attributes_and_eval_mode():
    def branch(m, x):
        m.calls = m.calls + 1
        m.sizes.append(len(x))
        return m.norm(m.linear(x).relu()) * m.calls

    modules = [Lambda(branch, norm=nn.BatchNorm1d(4), calls=nn.Buffer(torch.zeros(())), sizes=[]) for _ in "ab"]
    ours, loop = pair(modules)
    assert_same(ours, loop, two_forwards)
    assert_same(ours.eval(), loop.eval())
    assert ours[1].sizes == [3, 3, 3] and ours[1].norm.num_batches_tracked == 2


def test_dropout_is_a_function_of_the_default_generator():
    ours = ParallelBranches([Lambda(lambda m, x: m.drop(x), drop=nn.Dropout()) for _ in "abc"], workers=2)
    x = torch.ones(200, requires_grad=True)
    start = torch.get_rng_state()
    first, second = ours(x), ours(x)
    assert len(pids(ours)) == 2
    assert len({tuple(output.tolist()) for output in first + second}) == 6
    assert torch.equal(torch.autograd.grad(sum(first).sum(), x)[0], sum(first))
    end = torch.get_rng_state()
    for ours.workers in (1, 2, 3):
        torch.set_rng_state(start)
        assert_close((ours(x), ours(x), torch.get_rng_state()), (first, second, end), rtol=0, atol=0)
    assert_close(ours.eval()(x), [x] * 3)
    assert torch.equal(torch.get_rng_state(), end)


def test_state_dict_and_copies():
    ours, _ = pair(scans())
    ours(torch.randn(3, 4, 4))
    other = Loop(scans())
    for assign in (False, True):
        ours.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert_same(ours, other)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_same(twin, other)
        assert not pids(twin) & pids(ours)


def test_a_branch_that_raises():
    class Failing(Scan):
        def forward(self, x, fail=None):
            if fail == "forward":
                raise KeyError("forward")
            output = super().forward(x)
            if fail == "backward":
                output.register_hook(lambda _: 1 / 0)
            return output

    ours, loop = pair([Failing(), Failing()])
    x = torch.randn(3, 4, 4)
    with pytest.raises(KeyError, match="forward"):
        ours(x, "forward")
    with pytest.raises(ZeroDivisionError, match="In a worker"):
        sum(ours(x, "backward")).sum().backward()
    assert_same(ours, loop)


def test_graphs_that_the_caller_drops_are_freed():
    def branch(m, x):
        return m.linear(Marker.apply(x)), Marker.alive

    class Marker(torch.autograd.Function):
        alive = 0

        @staticmethod
        def forward(ctx, x):
            ctx.token = Token()
            return x.clone()

    class Token:
        def __init__(self):
            Marker.alive += 1

        def __del__(self):
            Marker.alive -= 1

    ours = ParallelBranches([Lambda(branch), Lambda(branch)], workers=2)
    x = torch.ones(4, requires_grad=True)
    kept = ours(x)
    assert [kept[0][1]] + [ours(x)[0][1] for _ in range(3)] == [1, 2, 2, 2]


def shared_batch_norm():
    norm = nn.BatchNorm1d(4)
    return [Lambda(lambda m, x: m.norm(m.linear(x)), norm=norm) for _ in "ab"]


def changes_its_input():
    return [Lambda(lambda m, x: m.linear(x.add_(1).clone())) for _ in "ab"]


def stores_an_object():
    return [Lambda(lambda m, x: setattr(m, "last", object()) or m.linear(x)) for _ in "ab"]


def borrows_a_parameter():
    first = Lambda(lambda m, x: m.linear(x))
    return [first, Lambda(lambda m, x: m.hidden[0](x), hidden=[first.linear])]


@pytest.mark.parametrize("build", [shared_batch_norm, changes_its_input, stores_an_object, borrows_a_parameter])
def test_what_workers_would_get_wrong_runs_as_a_loop_with_one_warning(build, caplog):
    ours, loop = pair(build())
    for _ in range(2):
        assert_same(ours, loop, parallel=False)
    assert caplog.text.count("one after another") == 1


def test_hooks_and_lazy_modules_run_in_the_caller():
    ours, loop = pair([Lambda(lambda m, x: m.linear(x)) for _ in "ab"])
    seen = []
    with ours[1].linear.register_forward_hook(lambda *_: seen.append(1)):
        assert_same(ours, loop, parallel=False)
    assert seen == [1]
    assert_same(ours, loop)
    ours[0].linear = nn.LazyLinear(4)
    assert_close(ours(torch.ones(4)), ours(torch.ones(4)))
    assert len(pids(ours)) == 2


def test_another_device_runs_the_loop():
    ours = ParallelBranches(scans(), workers=2).to("meta")
    assert ours(torch.ones(3, 4, 4, device="meta"))[0].is_meta and not pids(ours)


def test_refusals():
    with pytest.raises(UsageError, match="workers"):
        ParallelBranches([], workers=0)
    ours, x = ParallelBranches(scans(), workers=2), torch.randn(3, 4, 4, requires_grad=True)
    with pytest.raises(UsageError, match="workers=1"):
        torch.autograd.grad(sum(ours(x)).sum(), x, create_graph=True)
    loss = sum(ours(x)).sum()
    nn.init.zeros_(ours[0].cell.weight_hh)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
@pytest.mark.parametrize(("quota", "workers"), [(1, 0), (2, 2)])
def test_the_default_number_of_workers_keeps_to_the_cpu_quota(monkeypatch, quota, workers):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda cores: quota)
    branches = ParallelBranches(Lambda(lambda *args: torch.ones(1)) for _ in range(3))
    branches(torch.ones(1))
    assert len(pids(branches)) == workers
