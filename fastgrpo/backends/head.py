"""The LM head, applied only where a token is predicted, and never to many positions at once.

Logits take [positions, vocabulary] numbers, far more than anything else in an update. So positions go through the
head in chunks. For a frozen linear head, each chunk's gradient is worked out at once and its logits are dropped
(`_select_with_gradient` derives it). For any other head, the backward pass computes them again.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from fastgrpo.backends.matmul import Forward
from fastgrpo.backends.predictions import Predictions, Wanted
from fastgrpo.core import UserError

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**26}
_BARRED = -1e9  # a logit with no probability at any temperature. Minus infinity would make NaN of 0 * log(0)


class Head:
    def __init__(self, model: Any, barred: Sequence[int] = ()) -> None:
        config = model.config.get_text_config()
        self.linear = model.get_output_embeddings()
        self.multiply_back: Forward = partial(_times_weight, self.linear)  # a backend may have a quicker way
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.scale *= getattr(config, "lm_head_multiplier", None) or 1
        self.barred = [token for token in barred if token < len(self.linear.weight)]
        """The tokens that the policy never writes, in sampling and in its log-probs alike."""
        self._barred = torch.tensor(self.barred, dtype=torch.long, device=self.linear.weight.device)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.bar(self._own_logits(hidden))

    def bar(self, logits: Tensor) -> Tensor:
        """Rule the barred tokens out, in place."""
        return logits.index_fill_(-1, self._barred, _BARRED) if self.barred else logits

    def _own_logits(self, hidden: Tensor) -> Tensor:
        logits = self.linear(hidden.to(self.linear.weight.dtype))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.scale != 1:
            logits = logits * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits

    def check(self, hidden: Tensor, model_logits: Tensor) -> None:
        """Refuse a model that does more to its logits than we know of, rather than train on wrong ones."""
        if not agree(self._own_logits(hidden), model_logits):
            raise UserError(
                "This model transforms its logits in a way that fastgrpo does not support. See docs/models.md."
            )

    def predict(
        self, hidden: Tensor, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], wanted: Wanted
    ) -> Predictions:
        """Return on [rows, tokens] the log-prob of `targets[r][t]`, predicted from `hidden[sources[r][t]]`."""
        as_ids = partial(torch.tensor, dtype=torch.long, device=hidden.device)
        # Rows that share a prefix predict from the same positions. A token's owner is its place in `positions`.
        positions, owners = as_ids(list(chain(*sources))).unique(return_inverse=True)
        tokens = as_ids(list(chain(*targets)))
        is_linear_and_frozen = not self.softcap and not any(p.requires_grad for p in self.linear.parameters())
        size = max(1, CHUNK_LOGITS[hidden.device.type] // len(self.linear.weight))
        columns = 2 if wanted.entropies else 1
        flat = hidden.new_zeros(len(tokens), columns, dtype=torch.promote_types(hidden.dtype, torch.float32))
        for number, chunk in enumerate(hidden[positions].split(size)):
            inside = (owners // size == number).nonzero()[:, 0]
            arguments = (chunk, owners[inside] % size, tokens[inside], wanted)
            if not chunk.requires_grad:
                flat[inside] = self._select(*arguments)
            elif is_linear_and_frozen:
                flat[inside] = self._select_with_gradient(*arguments)
            else:
                flat[inside] = checkpoint(self._select, *arguments, use_reentrant=False)
        table = pad_sequence(list(flat.split([len(row) for row in targets])), batch_first=True)
        return Predictions(*table.unbind(2))

    def _select(self, hidden: Tensor, owners: Tensor, tokens: Tensor, wanted: Wanted) -> Tensor:
        """Return a column with the tokens' log-probs, and a second with the entropies if those are wanted."""
        logprobs = (self.logits(hidden) / wanted.temperature).log_softmax(-1)
        columns = [take(logprobs.flatten(), owners * logprobs.shape[1] + tokens)]
        if wanted.entropies:
            columns.append(take(-(logprobs.exp() * logprobs).sum(-1), owners))
        return torch.stack(columns, 1)

    def _select_with_gradient(self, hidden: Tensor, owners: Tensor, tokens: Tensor, wanted: Wanted) -> Tensor:
        """Do what `_select` does, and work its gradient out at once, so that no logits are kept or recomputed.

        With logits z = c W h, log p(t) = z[t] - logsumexp(z), and so d log p(t) / d h = c (W[t] - p W).
        The result is the value plus (h - h.detach()) . slope, which adds 0 and has exactly that gradient.

        For a confident token W[t] and p W nearly cancel, and 16 bits would round the difference away. So both
        are measured from an anchor a, one of the position's targets: (W[t] - W[a]) - (p - onehot(a)) W.

        The entropy H = -p . log p has d H / d h = -c (p * (log p + H)) W.
        """
        weight = self.linear.weight
        with torch.no_grad():
            logprobs = self.logits(hidden).div_(wanted.temperature).log_softmax(-1)
            values = logprobs[owners, tokens]
            if wanted.entropies:
                probabilities = logprobs.exp()
                entropies = -(probabilities * logprobs).sum(-1)
                entropy_slope = self.multiply_back(probabilities.mul_(logprobs + entropies[:, None]).to(weight.dtype))
                entropy_slope = entropy_slope.to(values.dtype) * (-self.scale / wanted.temperature)
            anchors = tokens.new_zeros(len(hidden)).scatter_reduce_(0, owners, tokens, "amax")
            residual = logprobs.exp_().scatter_add_(1, anchors[:, None], logprobs.new_full((len(hidden), 1), -1))
            expected = self.multiply_back(residual.to(weight.dtype))
            slope = weight[tokens].to(values.dtype) - weight[anchors[owners]] - expected[owners]
            slope *= self.scale / wanted.temperature
        change = hidden - hidden.detach()
        columns = [values + (take(change, owners) * slope).sum(-1)]
        if wanted.entropies:
            columns.append(take(entropies + (change * entropy_slope).sum(-1), owners))
        return torch.stack(columns, 1)


def _times_weight(linear: Any, slope: Tensor) -> Tensor:
    return slope @ linear.weight


def take(rows: Tensor, places: Tensor) -> Tensor:
    """Return `rows[places]`, repeatably: with brackets, a CPU's threads add a row's gradients in any order."""
    return rows.index_select(0, places)


def agree(first: Tensor, second: Tensor) -> bool:
    """Return whether two results of one computation differ by no more than 16-bit rounding."""
    return bool((first.float() - second.float()).norm() <= 0.05 * second.float().norm())
