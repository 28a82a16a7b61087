"""A backend holds the model that learns. This class computes log-probs the plain way, on padded rows."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.utils.logging import set_tqdm_hook

from fastgrpo.backends import adapters, targets
from fastgrpo.backends.head import Head, take
from fastgrpo.backends.predictions import MicroBatch, Predictions, Wanted
from fastgrpo.backends.routers import Routers
from fastgrpo.backends.sampler import Sampler, Stream
from fastgrpo.backends.tokenizer import Tokenizer
from fastgrpo.backends.vision import Vision
from fastgrpo.backends.vllm_engine import Engine
from fastgrpo.config import Config
from fastgrpo.core import UserError, hardware
from fastgrpo.core.records import Published, Row, Sampling
from fastgrpo.core.shapes import longer_context
from fastgrpo.core.shards import local

MICRO_BATCH_TOKENS = {"cpu": 256, "cuda": 4096}
# Numbers that a layer keeps for the backward pass, per token and unit of hidden size; roughly.
ACTIVATIONS = 24


def choose_dtype(setting: str, on_gpu: bool) -> torch.dtype:
    if setting not in ("auto", "bfloat16-mixed"):
        return getattr(torch, setting)
    if not on_gpu:
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


class Backend(Sampler):
    engine: Engine | None = None  # the vLLM engine that shares the model's weights, if Unsloth started one
    saves_embeddings = False  # whether the adapter replaced the model's embeddings, which must be saved with it
    trains_shards = False  # whether each rank holds only a share of the weights that are trained

    def __init__(self, config: Config, tokenizer: Tokenizer, model: Any, dtype: torch.dtype) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.dtype = dtype
        self.context = longer_context(tokenizer.shape, config.model.max_seq_length, config.rollout.room_to_finish)
        """The most tokens in a sequence: the model's limit, and after `use_sampler` the sampler's."""
        self.sampler_differs = dtype != torch.float32 or bool(config.rollout.servers)
        """Whether sampling and the update can disagree on a log-prob, as other kernels and 16 bits make them."""
        self.mixed_precision = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
        """What the trainer is told. With fp16, it scales the loss."""
        self.device: torch.device = model.get_output_embeddings().weight.device
        """Where the model computes. Unsloth may keep its input embedding in the host's memory."""
        self.has_adapter = hasattr(model, "peft_config")
        self.learns_prompt = self.has_adapter and model.active_peft_config.is_prompt_learning
        self.causal_lm = model.get_base_model() if self.has_adapter else model  # unwrapped; it still has the adapter
        self.shape = self.causal_lm.config.get_text_config()
        self.decoder = self.causal_lm.base_model
        if self.decoder is self.causal_lm:  # Llama 4 names its decoder wrongly
            self.decoder = self.causal_lm.get_submodule(targets.decoder_name(self.causal_lm))
        self.head = Head(model, tokenizer.image_ids)
        self.routers = Routers(self.decoder, self.shape)
        self.vision = Vision(self.causal_lm, self.decoder, tokenizer, self.device)
        check_vocabulary(tokenizer, len(model.get_input_embeddings().weight))
        self.trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.set_reference()
        self._base_weights = [] if self.has_adapter else self.reference_weights
        self.micro_batch_tokens = config.train.micro_batch_tokens or MICRO_BATCH_TOKENS[self.device.type]
        # `generate` fills unset values from the model's generation_config, such as a repetition penalty.
        kept = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        self.plain_generation = GenerationConfig(**kept)

    def use_sampler(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self.context = sampler.context

    def stream(self, sampling: Sampling) -> AbstractContextManager[Stream]:
        return self.sampler.stream(sampling)

    def publish(self, saved: Path | None = None) -> Published:
        return self.sampler.publish(saved)

    def logprobs(self, rows: Sequence[Row], temperature: float) -> Iterator[tuple[list[int], Tensor]]:
        """Do as `predict` does, for the log-probs alone."""
        return ((indices, found.logprobs) for indices, found in self.predict(rows, Wanted(temperature)))

    def predict(self, rows: Sequence[Row], wanted: Wanted) -> Iterator[MicroBatch]:
        """Compute the log-probs of the rows' targets and what else is wanted, a micro-batch at a time.

        Call backward on each micro-batch before asking for the next, and run the iterator to its end:
        a backend that shares work between micro-batches finishes the backward pass there.
        """
        copies: dict[Row, list[int]] = {}  # equal rows are computed once
        for index, row in enumerate(rows):
            copies.setdefault(row, []).append(index)
        waiting = self._in_order(copies)
        while waiting:
            count = max(1, self._how_many_fit(waiting))
            distinct, waiting = waiting[:count], waiting[count:]
            with self.autocast(), self.routers.recording(wanted.routing) as passes:
                hidden, starts = self._forward(distinct)
            sources = []
            for row, start in zip(distinct, starts, strict=True):
                sources.append([start + source for source in row.sources])
            found = self.head.predict(hidden, sources, [row.targets for row in distinct], wanted)
            if wanted.routing:
                pairs = zip(distinct, starts, strict=True)
                sums = [passes[0][start : start + len(row.inputs)].sum(0) for row, start in pairs]
                found = found._replace(routing=torch.stack(sums))
            batch = [index for row in distinct for index in copies[row]]
            places = self.tensor([place for place, row in enumerate(distinct) for _ in copies[row]])
            yield batch, Predictions._make(None if table is None else take(table, places) for table in found)

    def hidden_states(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        """Return what the LM head would read: from [rows, tokens] to [rows, tokens, hidden]."""
        return self.decoder(input_ids=input_ids, use_cache=False, **inputs).last_hidden_state

    def _forward(self, rows: Sequence[Row]) -> tuple[Tensor, Sequence[int]]:
        """Return the rows' hidden states on [tokens, hidden], and where each row starts."""
        # Padding goes on the right, where causal attention never looks, so no mask is needed.
        width = max(len(row.inputs) for row in rows)
        padded = [row.inputs + (0,) * (width - len(row.inputs)) for row in rows]
        with self.vision.showing(padded) as inputs:
            hidden = self.hidden_states(**inputs, **self.vision.layout(padded))
        return hidden.flatten(0, 1), range(0, len(rows) * width, width)

    def _in_order(self, rows: Iterable[Row]) -> list[Row]:
        """Put the longest rows first, so that padding is small and a lack of memory shows at once."""
        return sorted(rows, key=lambda row: -len(row.inputs))

    def _how_many_fit(self, rows: Sequence[Row]) -> int:
        """Return how many of the first rows make the next micro-batch. None of them needs much padding."""
        longest = len(rows[0].inputs)
        return sum(len(row.inputs) >= 0.75 * longest for row in rows[: self.micro_batch_tokens // longest])

    def save(self, folder: Path) -> None:
        options = {"save_embedding_layers": self.saves_embeddings} if self.has_adapter else {}
        self.model.save_pretrained(folder, state_dict=self.state_to_save(), **options)
        self.tokenizer.save(folder)

    def save_for_sampling(self, folder: Path) -> None:
        """Write the weights alone. An adapter stays one: merged into 16 bits, most of a small one is rounded away."""
        if self.has_adapter:
            self.model.save_pretrained(folder, save_embedding_layers=False)
            return
        state = self.state_to_save() or self.model.state_dict(keep_vars=True)
        rounded = {tensor: tensor.detach().to("cpu", self.dtype) for tensor in set(state.values())}  # tied ones once
        bars = set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
        try:  # a bar at every step would bury the run's own
            self.model.save_pretrained(folder, state_dict={name: rounded[tensor] for name, tensor in state.items()})
        finally:
            set_tqdm_hook(bars)

    def state_to_save(self) -> dict[str, Tensor] | None:
        """Return the weights, if the model does not hold them whole itself."""
        return None

    def fingerprint(self) -> list[int]:
        """Return numbers that change whenever the policy does: a checksum of each of its tensors."""
        own = [each for name, each in self.model.named_parameters() if "lora_" in name or not self.has_adapter]
        return torch.stack([local(each).flatten().view(torch.int16).sum(dtype=torch.int16) for each in own]).tolist()

    def name_base(self, name: str) -> None:
        """Set the base model that a saved adapter names."""
        if self.has_adapter:
            self.model.active_peft_config.base_model_name_or_path = name

    def load(self, folder: Path) -> None:
        """Load the weights that `save` wrote. The KL's reference stays as it is."""
        if self.has_adapter:
            adapters.fill(self.model, folder)
        else:
            self.model.load_state_dict(self.read_whole(folder))

    def read_whole(self, folder: Path) -> dict[str, Tensor]:
        """Read a saved model. Only transformers knows how an architecture's saved names map to its live ones."""
        return type(self.model).from_pretrained(folder, dtype=torch.float32, use_safetensors=True).state_dict()

    def use_less_memory(self, longest_row: int) -> bool:
        """Make the next update need less memory, and say whether that was possible."""
        if self.micro_batch_tokens <= longest_row:
            return False
        self.micro_batch_tokens //= 2
        return True

    def _activation_bytes(self, tokens: int) -> int:
        """Estimate what a backward pass over so many tokens keeps, without gradient checkpointing."""
        return ACTIVATIONS * self.shape.num_hidden_layers * self.shape.hidden_size * tokens * self.dtype.itemsize

    def free_bytes(self) -> int:
        if self.device.type == "cpu":
            return hardware.free_memory()
        reusable = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + reusable

    def total_bytes(self) -> int:
        return hardware.total_memory() if self.device.type == "cpu" else torch.cuda.mem_get_info(self.device)[1]

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()

    def tensor(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def set_reference(self) -> None:
        """Measure the KL against the weights as they are now."""
        self.reference_weights = [local(parameter).to("cpu", copy=True) for parameter in self.trainable_parameters]

    def move_reference(self, share: float) -> None:
        """Move the KL's reference this share of the way to the weights as they are now."""
        pairs = zip(self.reference_weights, self.trainable_parameters, strict=True)
        # Into new tensors, because a whole model's first reference is also its base.
        self.reference_weights = [(old * (1 - share)).add_(local(new).cpu(), alpha=share) for old, new in pairs]

    def reference_policy(self) -> AbstractContextManager[None]:
        """Swap in the weights from which GRPO started, which the KL is measured against."""
        return self._swapped(self.reference_weights)

    @contextmanager
    def _swapped(self, weights: Sequence[Tensor]) -> Iterator[None]:
        current = [parameter.data for parameter in self.trainable_parameters]
        try:
            for parameter, other in zip(self.trainable_parameters, weights, strict=True):
                parameter.data = other.to(parameter.device)
            yield
        finally:
            for parameter, data in zip(self.trainable_parameters, current, strict=True):
                parameter.data = data

    def policy(self, trained: bool) -> AbstractContextManager[Any]:
        """Keep the trained weights in place, or else swap in the base model's."""
        if trained:
            return nullcontext()
        return self.model.disable_adapter() if self.has_adapter else self._swapped(self._base_weights)

    @contextmanager
    def inference(self, trained: bool) -> Iterator[None]:
        """Make the model ready to generate, and afterwards put it back as it was."""
        was_training = self.model.training
        self._set_training(False)
        try:
            with self.policy(trained), torch.no_grad(), self.autocast():
                yield
        finally:
            if was_training:
                self._set_training(True)

    def _set_training(self, training: bool) -> None:
        self.model.train(training)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Work on a script's model, and leave it ready for the script to use."""
        try:
            yield
        finally:
            if self.engine:
                self.engine.wake()

    def close(self) -> None:
        self.sampler.close()
        self.unload()

    def unload(self) -> None:
        """Give the model's memory back."""
        if "bitsandbytes" in sys.modules:  # its 8-bit optimiser keeps the embedding layer
            sys.modules["bitsandbytes"].optim.GlobalOptimManager.get_instance().initialize()
        del self.model, self.causal_lm, self.decoder, self.head, self.routers, self.vision, self.trainable_parameters
        del self.reference_weights, self._base_weights


def check_vocabulary(tokenizer: Tokenizer, size: int) -> None:
    unknown = [text for text, token in tokenizer.added_tokens.items() if token >= size]
    if unknown:
        raise UserError(
            f"The adapter's tokenizer adds tokens, such as {unknown[0]!r}, but the adapter holds no embeddings for "
            "them. Save it again with save_embedding_layers=True, or remove its tokenizer's files to use the base's."
        )
