"""Divides a machine's cards between ranks, which learn, and replicas, which sample."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tabulate import tabulate

from fastgrpo.commands.doctor.memory import ModelSize, Target, rank_bytes, replica_bytes
from fastgrpo.config import Config
from fastgrpo.core import UserError
from fastgrpo.core.hardware import GIB, Gpu

_CARDS_PER_RANK = 3  # sampling a token takes about twice as long as learning from it. See docs/scale.md
_USABLE = 0.9  # of a card. vLLM takes no more, and the estimates are rough


@dataclass(frozen=True)
class Division:
    ranks: int  # on the first cards, one each
    replicas: int
    width: int  # the cards of a replica
    shard: bool
    rank_bytes: int  # estimated, on each of their cards
    replica_bytes: int

    def cards_of(self, replica: int) -> range:
        first = self.ranks + replica * self.width
        return range(first, first + self.width)

    def fits(self, memory: int | None) -> bool:
        return memory is None or max(self.rank_bytes, self.replica_bytes) <= _USABLE * memory

    def table(self, cards: list[Gpu]) -> str:
        """Return a line for each card. `cards` may be too few, as in a dry run for another machine."""
        learning = f"learns, with 1/{self.ranks} of the weights" if self.shard else "learns"
        if not self.replicas:
            learning = f"samples and {learning}"
        jobs = [(f"rank {rank}: {learning}", self.rank_bytes) for rank in range(self.ranks)]
        for replica in range(self.replicas):
            share = f", with 1/{self.width} of the weights" if self.width > 1 else ""
            jobs += [(f"replica {replica}: samples{share}", self.replica_bytes)] * self.width
        rows = []
        for number, (job, needed) in enumerate(jobs):
            card = cards[number] if number < len(cards) else None
            free = card.free_memory / GIB if card and card.free_memory else None
            rows.append([number, card.name if card else "", job, needed / GIB, free])
        return tabulate(rows, ["card", "", "job", "needs (GiB)", "free (GiB)"], floatfmt=".1f")


def divide(
    config_of: Callable[[bool, bool], Config], size: ModelSize, gpus: int, replicas: int | None, memory: int | None
) -> Division:
    """Return the best division that fits cards of `memory` bytes, or else the one that comes nearest.

    `config_of` gives the run's config with or without replicas, and with or without shards.
    """
    divisions = []
    for width, count in _choices(size, gpus, replicas):
        ranks = gpus - width * count
        for shard in (False, True):
            config = config_of(count > 0, shard)
            if shard and config.model.full_finetuning and config.train.optimizer == "adamw_8bit":
                continue  # as a stored run may have it. Its state cannot be split
            on_rank = rank_bytes(config, size, Target(True, False, memory), ranks)
            on_replica = replica_bytes(config, size, width) if count else 0
            divisions.append(Division(ranks, count, width, config.train.shard and ranks > 1, on_rank, on_replica))
    if not divisions:
        raise UserError(f"--replicas {replicas} leaves none of the {gpus} cards to learn on.")
    fitting = (each for each in divisions if each.fits(memory))
    return next(fitting, min(divisions, key=lambda each: max(each.rank_bytes, each.replica_bytes)))


def _choices(size: ModelSize, gpus: int, replicas: int | None) -> Iterator[tuple[int, int]]:
    """Yield a replica's cards and the number of replicas, from the quickest choice to the roomiest."""
    heads = getattr(size.shape, "num_attention_heads", 1)
    for width in (1, 2, 4, 8):
        if heads % width:  # vLLM splits a model by its heads
            return
        most = (gpus - round(gpus / _CARDS_PER_RANK)) // width or 1
        for count in range(most, 0, -1) if replicas is None else [replicas]:
            if width * count < gpus:
                yield width, count
