"""`fastgrpo-qlora`: load the model, train with the driver's prompts and rewards, and save the adapter."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from fastgrpo import backends
from fastgrpo.backends.hub import is_gguf, locate_model
from fastgrpo.config import Config
from fastgrpo.core import RunError, UserError, console
from fastgrpo.core.secrets import redacted
from fastgrpo.qlora.options import Options, in_flags, parse_options, parser
from fastgrpo.qlora.protocol import Channel, Stop, decimal

log = logging.getLogger(__name__)


def main() -> None:
    if {"-h", "--help"} & set(sys.argv):
        parser().print_help()
        return
    # Stdout is never put back, since libraries also print while the process exits.
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # `serve` has its own handler. One that arrives after DONE must not spoil the exit status.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(serve(sys.argv[1:], Channel(sys.stdin.buffer, outgoing)))


def serve(arguments: Sequence[str], channel: Channel) -> int:
    """Run the protocol to its end, and return the exit status."""
    with console.logs_on_stderr(), channel.stopping_on_signals():
        try:
            options = parse_options(arguments)
            config, backend = _load(options)
            with closing(backend), TemporaryDirectory(prefix="fastgrpo-") as scratch:
                loss = _train(options, config, backend, channel, Path(scratch))
            channel.send("DONE", f"final_loss={decimal(loss)}")
            return 0
        except (UserError, RunError) as error:
            message = in_flags(str(error))
            log.error("Error: %s", message)
        except Exception as error:  # the driver is waiting for a line, whatever went wrong
            message = redacted(f"{type(error).__name__}: {error}")
            log.exception("The run failed.")
        channel.send("ERROR", message)
        return 1


def _load(options: Options) -> tuple[Config, "backends.Backend"]:
    """Load the base model and any starting adapter. Return the config with the model's own context limit."""
    backends.check_requirements(options.config, training=True)
    locate_model(options.config.model.name)
    # The unpacked files go as soon as they are loaded, since drivers often end a trainer by killing it.
    with TemporaryDirectory(prefix="fastgrpo-") as model, TemporaryDirectory(prefix="fastgrpo-") as adapter:
        base = options.config.model.name
        config = options.config.updated("model", name=model if is_gguf(base) else base)
        backends.import_libraries(config.model)
        # These import transformers, which must come after Unsloth.
        from fastgrpo.gguf import layout, lora
        from fastgrpo.gguf.model import unpack

        log.info("Loading %s.", base)
        if is_gguf(base):
            unpack(Path(base), Path(model))
        tokenizer = backends.load_tokenizer(config.model)
        layout.check_supported(tokenizer.shape)
        limit = config.model.max_seq_length
        config = config.updated("model", max_seq_length=min(limit, tokenizer.max_positions or limit))
        if options.start:
            lora.unpack_adapter(options.start, tokenizer.shape, Path(adapter))
            log.info("Starting from %s, with its own rank, alpha and targets.", options.start)
        try:
            start = Path(adapter) if options.start else None
            return config, backends.load_backend(config, tokenizer, adapter=start, trainable=True)
        except UserError as error:  # name the user's files, not our temporary folders
            raise UserError(str(error).replace(adapter, str(options.start)).replace(model, base)) from error


def _train(options: Options, config: Config, backend: "backends.Backend", channel: Channel, scratch: Path) -> float:
    """Train until the last step or a stop, save the adapter whatever happens, and return the last loss."""
    from fastgrpo.qlora.driver import Driver, DriverRenderer
    from fastgrpo.rollouts.queue import RolloutQueue
    from fastgrpo.rollouts.worker import RolloutWorker
    from fastgrpo.training.batches import RolloutBatches
    from fastgrpo.training.checkpointing import Checkpointer
    from fastgrpo.training.events import Events
    from fastgrpo.training.trainer import GRPOTrainer

    driver = Driver(options, channel, backend.model)
    worker = RolloutWorker(DriverRenderer(config, backend.tokenizer), backend, driver)
    batches = RolloutBatches(config, RolloutQueue(config, driver, worker))
    trainer = GRPOTrainer(config, backend, scratch, [driver])
    channel.send("READY")
    try:
        with suppress(Stop):
            try:
                trainer.train(batches, Events(trainer), Checkpointer())
            finally:
                channel.allow_stop(False)
    finally:
        # With nothing learnt, an earlier run's adapter is worth more than ours.
        if driver.finished_steps or not options.output.exists():
            driver.save(options.output)
    return driver.loss
