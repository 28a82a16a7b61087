"""Made-up rollouts, and the plain computation that the trainer's gradient must equal on every backend."""

import random
from contextlib import closing, contextmanager

import torch

from fastgrpo import backends, objectives
from fastgrpo.core.records import Completion, Group, Problem, Row, Score, Trajectory
from fastgrpo.training.batches import make_batch

SIGNAL = [[0.0, 1.0, 0.2, 1.2], [0.5, 0.5, 0.5, 0.5], [1.0, 0.0, 0.5, 0.5], [0.0, None, 1.0, 0.0]]
NO_SIGNAL = [[0.2] * 4, [1.2] * 4]


@contextmanager
def open_trainer(config, folder):
    """A trainer to which tests hand their own batches."""
    tokenizer = backends.load_tokenizer(config.model)
    with closing(backends.load_backend(config, tokenizer, trainable=True)) as backend:
        from fastgrpo.training.trainer import GRPOTrainer

        yield GRPOTrainer(config, backend, folder)


def make_groups(rewards, seed=0, *, holes=False):
    """Ragged prompts with a common start. In each group, two completions are equal and one is truncated.

    With `holes`, each trajectory also has tokens between its turns that are read and not trained on. The two with
    equal tokens then differ in their masks.
    """
    rng = random.Random(seed)

    def tokens(low, high):
        return tuple(rng.randrange(200) for _ in range(rng.randint(low, high)))

    def turn(trajectory, ids):
        return trajectory.with_turn(Completion(ids, sampled_logprobs(ids), len(ids) == 8), "")

    stem, groups = tokens(6, 6), []
    for group_rewards in rewards:
        first = tokens(2, 7)
        completions = [first, first, first[:1] + tokens(0, 5), tokens(8, 8)]
        prompt = Trajectory().with_context(stem + tokens(1, 9))
        trajectories = [turn(prompt, ids) for ids in completions]
        if holes:
            rest = tokens(9, 9)
            trajectories = [
                turn(turn(each.with_context(rest[: 1 + at]), rest[1 + at : 5]).with_context(rest[5:7]), rest[7:])
                for at, each in enumerate(trajectories)
            ]
            trajectories[-1] = trajectories[-1].with_context(tokens(2, 2))  # an episode may end on a reply
        group = Group(Problem("made up", "", None), tuple(trajectories))
        groups.append(group.with_values("score", [Score(reward=reward) for reward in group_rewards]))
    return groups


def trajectories_of(groups):
    return [trajectory for group in groups for trajectory in group.trajectories]


def row_of(prompt, completion):
    return Row(prompt + completion, (False,) * len(prompt) + (True,) * len(completion))


def sampled_table(groups, like):
    """The sampler's log-probs on [rows, targets]."""
    rows = [like.new_tensor(each.logprobs)[list(each.mask)] for each in trajectories_of(groups)]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def sampled_logprobs(ids):
    """Around those of a random model, and far enough from them that some sampler weights reach their cap."""
    return tuple(-4.5 - token % 7 / 2 for token in ids)


def nudge(parameters, size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter)


def plain_logprobs(backend, groups, temperature):
    """[rows, tokens] in float64: each row alone through the model's own forward pass."""
    rows = []
    for trajectory in trajectories_of(groups):
        ids = torch.tensor([trajectory.ids], device=backend.device)
        with backend.autocast():
            logits = backend.model(input_ids=ids, use_cache=False).logits[0, :-1]
        logprobs = (logits.double() / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])
        rows.append(logprobs[list(trajectory.mask[1:]), 0])
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def plain_loss(trainer, groups, old=None, reference=None):
    """The loss over every row at once, from the public functions."""
    algorithm, rollout = trainer.algorithm, trainer.run_config.rollout
    current = plain_logprobs(trainer.backend, groups, rollout.temperature)
    lengths = [0 if t.truncated and algorithm.mask_truncated else sum(t.mask) for t in trajectories_of(groups)]
    mask = torch.arange(current.shape[1]) < torch.tensor(lengths)[:, None]
    rewards = [[torch.nan if a.score.reward is None else a.score.reward for a in g.trajectories] for g in groups]
    advantages = objectives.group_advantages(torch.tensor(rewards, dtype=torch.float64), algorithm.scale_rewards)
    is_corrected = algorithm.sampler_correction
    if is_corrected is None:
        is_corrected = trainer.backend.dtype != torch.float32 or trainer.run_config.model.dtype == "bfloat16-mixed"
    return -objectives.objective(
        current,
        current if old is None else old,
        mask.to(current.device),
        advantages.flatten().to(current.device),
        algorithm.epsilon,
        epsilon_high=algorithm.epsilon_high,
        ratio=algorithm.ratio,
        clip=algorithm.clip,
        average=algorithm.average,
        beta=algorithm.beta,
        reference=reference,
        max_tokens=rollout.max_tokens,
        sampled=sampled_table(groups, current) if is_corrected else None,
    )


def gradient(backend):
    return torch.cat([parameter.grad.flatten() for parameter in backend.trainable_parameters]).double()


def gradient_of(backend, loss):
    for parameter in backend.trainable_parameters:
        parameter.grad = torch.zeros_like(parameter)
    loss.backward()
    return gradient(backend)


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())


def compare_gradients(trainer, groups, *, off_policy=False):
    """Move the policy from its start, and return the trainer's gradient, the plain one, and the metrics."""
    backend, temperature = trainer.backend, trainer.run_config.rollout.temperature
    with torch.no_grad():
        reference = plain_logprobs(backend, groups, temperature)
    nudge(backend.trainable_parameters, 0.03, seed=1)
    batch = make_batch(groups, trainer.run_config)
    metrics, old = trainer.learner.compute_gradient(batch), None
    if off_policy:
        with torch.no_grad():
            old = plain_logprobs(backend, groups, temperature)
        nudge(backend.trainable_parameters, 0.08, seed=2)
        metrics = trainer.learner.compute_gradient(batch)
    found = gradient(backend)
    return found, gradient_of(backend, plain_loss(trainer, groups, old, reference)), metrics
