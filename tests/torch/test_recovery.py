"""Checkpoints, and steps that fail or lose their reply."""

import copy

import httpx
import pytest
import safetensors.torch
import torch
from torch import nn

import hipserve
from hipserve import BufferLost, InvalidRequest
from hipserve.torch import Trainer
from tests.service.support import Server
from tests.torch import models
from tests.torch.oracle import adamw, sgd


def trainer_of(client, task, optimize=sgd, **options):
    model = copy.deepcopy(task.model)
    return Trainer(client, model, optimize(model)[0], task.loss, **options)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_run_goes_on_with_the_same_bits_after_the_service_is_killed(client, device, cache_dir, tmp_path):
    task, path = models.gpt2(dropout=0.1), tmp_path / "run.safetensors"
    batches = [task.batch(4) for _ in range(7)]
    options = {"autocast": torch.bfloat16, "clip_norm": 1.0, "accumulate": 2}
    unbroken = trainer_of(client, task, adamw, seed=5, **options)
    losses = [unbroken.step(*batch) for batch in batches]

    def assert_resumes(trainer):
        trainer.load(path)
        assert trainer.steps == 3
        assert [trainer.step(*batch) for batch in batches[3:]] == losses[3:]
        assert_same_bits(trainer.state_dict(), unbroken.state_dict())

    with Server(tmp_path, devices=[device], cache=cache_dir) as first:
        survivor = trainer_of(first.client, task, adamw, seed=5, **options)
        for batch in batches[:3]:
            survivor.step(*batch)
        survivor.save(path)  # in the middle of an accumulation
        first.process.kill()
        first.process.wait()
        with Server(tmp_path, f"--port={first.port}", devices=[device], cache=cache_dir) as second:
            with pytest.raises((BufferLost, hipserve.UnknownPlan)):
                survivor.step(*batches[3])
            assert_resumes(survivor)
            assert_resumes(trainer_of(second.client, models.gpt2(dropout=0.1), adamw, seed=6, **options))
            first.client.close()


def test_a_checkpoint_has_the_state_dicts_names_and_the_groups_settings(client, tmp_path):
    task, path = models.gpt2(), tmp_path / "run.safetensors"
    optimizer, _ = adamw(task.model)
    trainer = Trainer(client, task.model, optimizer, task.loss)
    trainer.step(*task.batch(4))
    trainer.save(path)
    settings = optimizer.state_dict()["param_groups"]
    optimizer.param_groups[0] |= {"lr": 1.0, "betas": (0.1, 0.2)}
    trainer.load(path)
    trainer.sync_to(task.model)
    saved = {name: each for name, each in safetensors.torch.load_file(path).items() if not name.startswith(".")}
    assert_same_bits(saved, task.model.state_dict())
    assert optimizer.state_dict()["param_groups"] == settings
    assert list(tmp_path.iterdir()) == [path]


def test_a_bad_checkpoint_is_refused_and_changes_nothing(client, tmp_path):
    task, path = models.mlp(), tmp_path / "run.safetensors"
    batch = task.batch(4)
    trainer, twin = trainer_of(client, task), trainer_of(client, task)
    trainer.save(path)
    good = path.read_bytes()
    trainer.step(*batch), twin.step(*batch)
    narrower = task._replace(model=nn.Sequential(nn.Linear(12, 15)))
    faults = {
        "is damaged, or is not safetensors": lambda: path.write_bytes(good[:-10]),
        "checksum does not match": lambda: path.write_bytes(good[:-1] + bytes([good[-1] ^ 1])),
        "is damaged: its checksum": lambda: path.write_bytes(good.replace(b'steps\\":0', b'steps\\":7')),
        "has format '9'; this reads '1'": lambda: path.write_bytes(good.replace(b'version":"1', b'version":"9')),
        "not written by Trainer.save": lambda: safetensors.torch.save_file(task.model.state_dict(), path),
        r'"0.weight" is torch.float32 \[15, 12\] there': lambda: trainer_of(client, narrower).save(path),
        '"optimizer" is AdamW there, and SGD': lambda: trainer_of(client, task, adamw).save(path),
        '"accumulate" is 2 there, and 1': lambda: trainer_of(client, task, accumulate=2).save(path),
    }
    for message, write in faults.items():
        write()
        with pytest.raises(InvalidRequest, match=message):
            trainer.load(path)
    assert (trainer.step(*batch), trainer.steps) == (twin.step(*batch), 2)
    assert_same_bits(trainer.state_dict(), twin.state_dict())


class LosesReplies(httpx.HTTPTransport):
    losses = 0

    def handle_request(self, request):
        response = super().handle_request(request)
        if self.losses and request.url.path.endswith("/infer"):
            self.losses -= 1
            response.read()
            raise httpx.ReadError("the reply was lost")
        return response


def test_a_step_whose_reply_was_lost_is_applied_once(client):
    task, transport = models.mlp(), LosesReplies()
    batches = [task.batch(4) for _ in range(4)]
    unbroken = trainer_of(client, task, adamw)
    losses = [unbroken.step(*batch) for batch in batches]
    with hipserve.Client(client.url, http=httpx.Client(transport=transport)) as lossy:
        trainer = trainer_of(lossy, task, adamw)
        transport.losses = 2
        assert trainer.step(*batches[0]) == losses[0]  # the client resends it

        lossy.session.retry_seconds, transport.losses = 0, 1
        with pytest.raises(httpx.ReadError):
            trainer.step(*batches[1])
        assert trainer.step(*batches[1]) == losses[1]  # the caller does

        transport.losses = 1
        with pytest.raises(httpx.ReadError):
            trainer.step(*batches[2])
        assert trainer.step(*batches[3]) == losses[3]  # the caller moves on
        assert_same_bits(trainer.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("label", [5, -1])
def test_state_that_a_failed_step_half_wrote_is_refused_until_load(client, tmp_path, label):
    task, path = models.mlp(), tmp_path / "run.safetensors"
    trainer, (inputs, target) = trainer_of(client, task), task.batch(4)
    trainer.save(path)
    output, loss = trainer.eval(inputs), trainer.step(inputs, target)
    with pytest.raises(InvalidRequest, match="index"):
        trainer.step(inputs, torch.tensor([0, label, 0, 0]))
    for use in (lambda: trainer.step(inputs, target), lambda: trainer.eval(inputs), lambda: trainer.save(path)):
        with pytest.raises(InvalidRequest, match=r"half written, because step 2 failed .* load a checkpoint"):
            use()
    trainer.load(path)
    assert_same_bits(trainer.eval(inputs), output)
    assert trainer.step(inputs, target) == loss
