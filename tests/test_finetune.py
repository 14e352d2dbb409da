import io
import logging
import os
import signal
import sys

import fsspec
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from oracles import logged, random_pomdp
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import MixedPrecision
from torch.testing import assert_close

import torchwfa
from torchwfa import FineTuner, StochasticWFA, Trajectories, TrajectoryDataModule, ValueHead
from torchwfa.data.encoding import encode
from torchwfa.learning.finetune import finetune
from torchwfa.learning.losses import losses, retrace
from torchwfa.learning.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(accelerator="cpu", **{"enable_checkpointing": False} | quiet | options)


def held_out(module, data):
    return trainer().validate(module, datamodule=data, verbose=False)[0]


@pytest.fixture
def data(tiger_data):
    return TrajectoryDataModule(tiger_data)


def test_on_policy_retrace_is_the_n_step_return():
    reward, value, gamma = torch.randn(1, 9), torch.randn(1, 10), 0.9
    error = reward + gamma * value[:, 1:] - value[:, :-1]
    target = value[0, 0] + retrace(error, torch.ones(1, 9), gamma, steps=5)[0, 0]
    assert_close(target, sum(gamma**t * reward[0, t] for t in range(5)) + gamma**5 * value[0, 5])


def test_an_action_that_the_uniform_policy_would_not_take_cuts_the_trace():
    assert retrace(torch.tensor([[1.0, 10, 100]]), torch.tensor([[1, 9, 0]]), 0.5).tolist() == [[6, 10, 100]]


@pytest.mark.parametrize("chances", [[0.5, 0.5], [0.85, 0.15]], ids=["uniform", "skewed"])
def test_the_returns_alone_teach_the_uniform_policys_value(chances):
    pomdp = random_pomdp(1, states=1, observations=1, discount=0.5)
    steps = logged(pomdp, lambda seen: np.tile(chances, (len(seen), 1)), 200, 20)
    steps["rewards"] = 1.0 * (np.random.default_rng(9).random((200, 20)) < 0.2 + 0.6 * steps["actions"])
    wfa, head, batch = StochasticWFA(2, 1, 1), ValueHead(0.5), encode(Trajectories(**steps))
    optimizer = torch.optim.Adam([wfa.transition], 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        losses(wfa, head, *batch).returns.backward()
        optimizer.step()
    assert head(wfa).item() == pytest.approx(0.5 / (1 - 0.5), abs=0.05)


@pytest.mark.parametrize(("model", "noise"), [("stochastic", 1.0), ("signed", 0.04)])
def test_training_mends_jittered_weights(data, model, noise):
    module = FineTuner.from_data(data, model=model)
    fitted = held_out(module, data)["val_loss"]
    for weight in module.parameters():
        weight.data += noise * torch.randn_like(weight)
    assert held_out(module, data)["val_loss"] > fitted + 0.05
    trainer(max_epochs=8).fit(module, datamodule=data)
    assert held_out(module, data)["val_loss"] < fitted + 0.01


@pytest.mark.parametrize("model", ["stochastic", "signed"])
def test_training_improves_on_random_weights(data, model):
    module = FineTuner.from_data(data, model=model, init="random", search=False, num_states=4)
    before = held_out(module, data)["val_likelihood"]
    finetune(module, data, Settings(search=False))
    assert held_out(module, data)["val_likelihood"] < before - 0.1


def test_the_penalty_pulls_back_a_diverging_automaton(data):
    module = FineTuner.from_data(data, model="signed", learning_rate=0.02)
    unit = module.wfa.unit
    module.wfa.matrices.data[0, 0, 0] += 4 * (torch.eye(2) - unit[:, None] * unit)
    assert held_out(module, data)["val_penalty"] > 1
    trainer(max_epochs=10).fit(module, datamodule=data)
    assert module.head(module.wfa).isfinite().all()


def test_a_ruinous_learning_rate_leaves_the_best_weights(data):
    module = FineTuner.from_data(data, model="signed", learning_rate=5.0)
    before = held_out(module, data)["val_loss"]
    finetune(module, data, Settings())
    assert held_out(module, data)["val_loss"] <= before


@pytest.mark.parametrize("model", ["stochastic", "tt", "signed"])
def test_a_checkpoint_loads_without_running_code_and_resumes(data, tmp_path, model):
    module = FineTuner.from_data(data, np.float64(0.9), model=model, search=False, num_states=np.int64(3))
    first, path = trainer(max_epochs=1), tmp_path / "last.ckpt"
    first.fit(module, datamodule=data)
    first.save_checkpoint(path)
    loaded = FineTuner.load_from_checkpoint(path, weights_only=True)
    assert_close(loaded.to_agent("greedy").wfa.B, module.to_agent("greedy").wfa.B)
    second = trainer(max_epochs=2)
    second.fit(loaded, datamodule=data, ckpt_path=path, weights_only=True)
    assert second.global_step == 40


def test_other_trajectories_are_refused(data):
    other = TrajectoryDataModule(torchwfa.sample(random_pomdp(0), 500))
    with pytest.raises(ValueError, match="other actions, observations or rewards"):
        trainer(max_epochs=1).fit(FineTuner.from_data(data, search=False), datamodule=other)


def test_weights_that_em_has_settled_are_not_traded_for_noise(data):
    module = FineTuner.from_data(data)
    before = module.wfa.B.detach()
    losses, kept = finetune(module, data, Settings(max_epochs=20))
    assert min(losses) < losses[kept] == losses[0]
    assert module.wfa.B.equal(before)


def test_after_a_search_the_start_is_left_as_em_fitted_it(data):
    module = FineTuner.from_data(data)
    module.wfa.transition.data += torch.randn_like(module.wfa.transition)
    before = module.wfa.beta.detach()
    assert finetune(module, data, Settings(max_epochs=2))[1] > 0
    assert module.wfa.beta.equal(before)
    assert module.wfa.start.requires_grad


@pytest.fixture
def module(data):
    return FineTuner.from_data(data, search=False, num_states=2)


@pytest.mark.parametrize("source", ["url", "store", "stream", "file"])
def test_no_checkpoint_runs_code_unasked(data, module, tmp_path, monkeypatch, source):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (first := trainer()).validate(module, datamodule=data, verbose=False)
    first.save_checkpoint(path := tmp_path / "checkpoints" / "a.ckpt")
    torch.save(torch.load(path) | {"extra": Payload()}, path)
    monkeypatch.setattr("torch.hub.get_dir", lambda: str(tmp_path))  # so the URL is found in torch's cache
    monkeypatch.setattr("torch.hub.download_url_to_file", pytest.fail)
    fsspec.filesystem("memory").pipe("a.ckpt", path.read_bytes())

    def given():
        sources = {"url": "http://localhost/a.ckpt", "store": "memory://a.ckpt", "file": path}
        return sources.get(source) or io.BytesIO(path.read_bytes())

    with pytest.raises(ValueError, match=r"weights_only=False|not a torchwfa checkpoint"):
        FineTuner.load_from_checkpoint(given())
    assert not (tmp_path / "ran").exists()
    assert_close(FineTuner.load_from_checkpoint(given(), weights_only=False).wfa.B, module.wfa.B)
    assert (tmp_path / "ran").exists()


def signalled(module, data, number, handler):
    send = LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(number))
    before = signal.signal(number, handler)
    try:
        return finetune(module, data, Settings(max_epochs=1, callbacks=[send]))
    finally:
        signal.signal(number, before)


def test_a_sigterm_that_the_caller_passes_over_stops_nothing(data, module):
    heard = []
    losses, _ = signalled(module, data, signal.SIGTERM, lambda *_: heard.append(1))
    assert (len(heard), len(losses)) == (20, 2)


def test_only_ctrl_c_becomes_a_keyboard_interrupt(data, module):
    with pytest.raises(SystemExit, match="7"):
        signalled(module, data, signal.SIGTERM, lambda *_: sys.exit(7))
    with pytest.raises(KeyboardInterrupt):
        signalled(module, data, signal.SIGINT, signal.default_int_handler)


def test_a_scaled_gradient_is_unscaled_before_it_is_clipped(data):
    def first_gradient(scale):
        module = FineTuner.from_data(data, search=False, num_states=2)
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))
        (run := trainer(max_steps=1, plugins=[plugin])).fit(module, datamodule=data)
        return run.optimizers[0].state[module.wfa.transition]["exp_avg"]

    assert first_gradient(1.0).abs().max() > 1e-2
    assert_close(first_gradient(1024.0), first_gradient(1.0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_half_precision_learns_as_float32_does(data, precision):
    modules = [FineTuner.from_data(data, search=False, num_states=2) for _ in range(2)]
    for module, each in zip(modules, (precision, "32-true"), strict=True):
        trainer(max_steps=5, precision=each).fit(module, datamodule=data)
    assert_close(modules[0].wfa.B, modules[1].wfa.B, rtol=0, atol=1e-3)


def test_reward_levels_are_stored_but_never_moved_or_rounded():
    wfa, other = StochasticWFA(1, 2, 2, reward_levels=[0.1, 1 / 3]), StochasticWFA(1, 2, 2)
    assert torch.float64 not in {tensor.dtype for tensor in (*wfa.parameters(), *wfa.buffers())}  # for MPS
    other.load_state_dict(wfa.bfloat16().state_dict())
    assert other.reward_levels.tolist() == [[0.1, 1 / 3]]


def test_the_log_can_be_written_in_ascii(data, module, caplog):
    with caplog.at_level(logging.INFO, "torchwfa"):
        finetune(module, data, Settings(max_epochs=1))
    assert "Fine-tuned" in caplog.text
    assert caplog.text.isascii()
