"""Loops that give their state to `restore_checkpoint`, killed and run again in this process."""

import collections
import copy
import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

from tests.support.restarts import FolderStore, Killed
from tfx_flock import training
from tfx_flock.frameworks import session
from tfx_flock.frameworks.loops.checkpoints import StateLoops
from tfx_flock.recovery.checkpointer import Checkpointer, Code
from tfx_flock.recovery.collective import Collective
from tfx_flock.recovery.notice import RestartNeeded
from tfx_flock.recovery.policy import SavePolicy

X = torch.linspace(-1, 1, 32).reshape(16, 2)


class Job:
    """Runs `train` with no session, and then with one, killed at its fourth step."""

    def __init__(self, folder, monkeypatch, train):
        self.steps, self.kill_at, self.said = 0, None, []
        self.calm, self.calm_steps = train(self.step), self.steps
        self.steps, self.kill_at, store = 0, 4, FolderStore(folder / "store")
        for _ in range(5):
            policy = functools.partial(SavePolicy, 0, 1, 0)
            loops = StateLoops(Checkpointer(store, policy, Code("code"), self.said.append, True), Collective())
            monkeypatch.setattr(session.current(), "restore_state", loops.restore, raising=False)
            monkeypatch.setattr(session.current(), "save_state", loops.save, raising=False)
            try:
                with loops.undo:
                    try:
                        self.result = train(self.step)
                    except UnboundLocalError:
                        loops.check_last()
                        raise
                    loops.check_last()
                return
            except (Killed, RestartNeeded):
                pass

    def step(self):
        self.steps += 1
        if self.steps == self.kill_at:
            raise Killed


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("tfx_flock.recovery.call_site.user_frames", frames_of_train)
    return functools.partial(Job, tmp_path, monkeypatch)


def frames_of_train():
    """pytest's own frames stand for those of tfx-flock, which are left out."""
    frames = [each.frame for each in inspect.stack(0) if each.filename == __file__]
    return frames[1 : [frame.f_code for frame in frames].index(Job.__init__.__code__)]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 300), nn.BatchNorm1d(300), nn.Dropout(0.3), nn.Linear(300, 1))


def numbers(module):
    return [each.float().tolist() for each in module.state_dict().values()]


def only_the_model_is_given(step):
    model, generator, noise = network(), torch.Generator().manual_seed(1), np.random.default_rng(0)
    scale = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.AdamW([*model.parameters(), scale], 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    average, averaged = model[0].weight.detach().clone(), torch.optim.swa_utils.AveragedModel(model)
    loader = torch.utils.data.DataLoader(X, 8, shuffle=True, generator=generator)
    for epoch in range(training.restore_checkpoint(model), 6):
        step()
        for rows in loader:
            ((scale * model(rows) - noise.normal()) ** 2).mean().backward()
        if epoch % 2:  # So that the checkpoint before the kill has gradients that are not yet used.
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if epoch == 1:
            model[0].bias.requires_grad_(False)
            model[2].p = 0.1
            model[1].eval()
        average.lerp_(model[0].weight.detach(), 0.5)
        averaged.update_parameters(model)
        training.save_checkpoint(model, epoch + 1)
    return numbers(model), numbers(averaged), average.tolist(), scale.item()


@dataclasses.dataclass
class Run:
    model: nn.Module
    best: object = None
    best_loss: float = float("inf")


def best_weights_in_a_dataclass(step):
    state, history = Run(network().bfloat16()), []
    optimizer = torch.optim.SGD(state.model.parameters(), 0.05, momentum=0.9)
    _, start = training.restore_checkpoint([state, history])
    for epoch in range(start, 6):
        step()
        optimizer.zero_grad()
        (loss := state.model(X.bfloat16()).square().mean()).backward()
        optimizer.step()
        history.append(loss.item())
        if loss < state.best_loss:
            state.best, state.best_loss = copy.deepcopy(state.model.state_dict()), loss.item()
        training.save_checkpoint([state, history], epoch + 1)
    state.model.load_state_dict(state.best)
    return numbers(state.model), history


Moments = collections.namedtuple("Moments", "count mean")


def trees_that_share_their_start(step):
    first = {"w": np.ones((40, 40), "float32"), "half": jnp.ones(3, jnp.bfloat16)}
    state = {"params": first, "average": first, "moments": Moments(jnp.asarray(0.5), None), "key": jax.random.key(0)}
    state, start = training.restore_checkpoint(state)
    for number in range(start, 6):
        step()
        key, own = jax.random.split(state["key"])
        scale = state["moments"].count
        params = jax.tree.map(lambda a, b: a * scale + b * jax.random.normal(own, (), b.dtype), state["params"], first)  # noqa: B023
        average = jax.tree.map(lambda a, b: (a + b) / 2, state["average"], params)
        state = {"params": params, "average": average, "moments": Moments(scale * 1.1, params["w"].mean()), "key": key}
        training.save_checkpoint(state, number + 1)
    return jax.tree.map(lambda each: (str(each.dtype), each.tolist()), [state["params"], state["average"]])


def two_stages(step):
    weights = jnp.ones(2)
    for rate in (0.5, 3.0):
        weights, start = training.restore_checkpoint(weights)
        for number in range(start, 2):
            step()
            weights = weights * rate + 1
            training.save_checkpoint(weights, number + 1)
    return weights.tolist()


class NoisyRows(torch.utils.data.Dataset):
    def __init__(self):
        self.draws = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, number):
        return X[number] + self.draws.normal()


class Learner:
    def __init__(self):
        self.model, self.loader = torch.jit.script(network()), torch.utils.data.DataLoader(NoisyRows(), 8)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.average, self.updates, self.losses = 0.0, 0, []
        self.start = training.restore_checkpoint(self.model)

    def __call__(self, step):
        for epoch in range(self.start, 6):
            step()
            for rows in self.loader:
                (loss := self.model(rows).mean()).backward()
                self.optimizer.step()
                self.average, self.updates = 0.9 * self.average + loss.detach(), self.updates + 1
            self.losses.append(loss.item())
            if epoch == 1:
                self.model.eval()
            training.save_checkpoint(self.model, epoch + 1)
        return numbers(self.model), self.average.item(), self.updates, self.losses


def state_in_attributes(step):
    return Learner()(step)


def state_dicts_in_a_while_loop(step):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    saved, done = training.restore_checkpoint({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    while done < 6:
        step()
        model(X).mean().backward()
        optimizer.step()
        done += 1
        training.save_checkpoint({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, done)
    return numbers(model)


@pytest.mark.parametrize(
    "train",
    [
        only_the_model_is_given,
        best_weights_in_a_dataclass,
        trees_that_share_their_start,
        two_stages,
        state_in_attributes,
        state_dicts_in_a_while_loop,
    ],
)
def test_a_killed_loop_repeats_one_step_and_ends_as_a_calm_one(run, train):
    job = run(train)
    assert (job.result, job.steps) == (job.calm, job.calm_steps + 1), job.said


def momentum_is_left_out(step):
    weights, momentum = jnp.ones(2), jnp.zeros(2)
    weights, start = training.restore_checkpoint(weights)
    for number in range(start, 6):
        step()
        momentum = momentum / 2 + weights
        weights = weights - momentum / 9
        training.save_checkpoint(weights, number + 1)
    return weights.tolist()


def optimizer_comes_late(step):
    model = network()
    start = training.restore_checkpoint(model)
    optimizer = torch.optim.Adam(model.parameters())
    for number in range(start, 6):
        step()
        model(X).mean().backward()
        optimizer.step()
        training.save_checkpoint(model, number + 1)
    return numbers(model)


def optimizer_is_hidden(step):
    model = network()
    update = torch.optim.Adam(model.parameters()).step
    for number in range(training.restore_checkpoint(model), 6):
        step()
        model(X).mean().backward()
        update()
        training.save_checkpoint(model, number + 1)
    return numbers(model)


def two_calls_for_one_loop(step):
    a, start = training.restore_checkpoint({"n": 1})
    b, _ = training.restore_checkpoint({"n": 1})
    for number in range(start, 6):
        step()
        a, b = {"n": a["n"] + b["n"]}, {"n": a["n"]}
        training.save_checkpoint(a, number + 1)
        training.save_checkpoint(b, number + 1)
    return a, b


def best_score_is_a_local(step):
    state, start = training.restore_checkpoint({})
    best = 9
    for number in range(start, 6):
        step()
        best = min(best, [7, 6.5, 8, 8, 8, 8][number])
        training.save_checkpoint(state, number + 1)
    return best


def history_comes_late(step):
    state, start = training.restore_checkpoint({})
    history = []
    for number in range(start, 6):
        step()
        history.append(number)
        training.save_checkpoint(state, number + 1)
    return history


def generator_comes_late(step):
    total, start = training.restore_checkpoint(np.zeros(1))
    draws = np.random.default_rng(0)
    for number in range(start, 6):
        step()
        total = total + draws.normal()
        training.save_checkpoint(total, number + 1)
    return total.tolist()


def the_best_model_is_a_copy(step):
    model = network()
    state, start = training.restore_checkpoint({"model": model, "best": model})
    for number in range(start, 6):
        step()
        model[0].bias.data += 1
        state["best"] = copy.deepcopy(model) if number == 0 else state["best"]
        training.save_checkpoint(state, number + 1)
    return numbers(model), numbers(state["best"])


class Unreadable:
    @property
    def __dict__(self):
        raise OSError("closed")


def an_object_in_scope_raises(step):
    _connection = Unreadable()
    state, start = training.restore_checkpoint({"total": 0})
    for number in range(start, 6):
        step()
        state["total"] += number
        training.save_checkpoint(state, number + 1)
    return state


def a_part_needs_pickle(step):
    state, start = training.restore_checkpoint({"rows": iter(range(9))})
    for number in range(start, 6):
        step()
        last = next(state["rows"])
        training.save_checkpoint(state, number + 1)
    return last


@pytest.mark.parametrize(
    ("train", "reason"),
    [
        (momentum_is_left_out, "hands momentum on to the next"),
        (optimizer_comes_late, "an optimizer (Adam) was not in scope"),
        (optimizer_is_hidden, "an optimizer (Adam) was not in scope"),
        (two_calls_for_one_loop, "Make one call for the whole loop"),
        (best_score_is_a_local, "hands best on to the next"),
        (history_comes_late, "history changes, and did not exist"),
        (generator_comes_late, "draws did not exist"),
        (the_best_model_is_a_copy, "state['best'] is another object"),
        (an_object_in_scope_raises, "raised OSError"),
        (a_part_needs_pickle, "state['rows'] cannot be stored"),
    ],
)
def test_state_that_would_be_lost_is_named_and_the_loop_runs_again(run, train, reason):
    job = run(train)
    assert (job.result, job.steps) == (job.calm, job.calm_steps + 4)
    assert reason in job.said[0]


def test_a_loop_that_is_restored_at_its_end_repeats_the_round_whose_variables_are_read(run):
    def train(step):
        state, start = training.restore_checkpoint({"total": 0})
        for number in range(start, 3):
            step()
            state["total"] += (last := number + 1)
            training.save_checkpoint(state, number + 1)
        step()
        return last, state["total"]

    job = run(train)
    assert (job.result, job.steps) == ((3, 6), 7)
