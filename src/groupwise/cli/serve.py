"""`groupwise serve`."""

import gc
import os
import signal
from collections.abc import Sequence
from contextlib import closing, suppress
from hmac import compare_digest

from groupwise.cli import SUMMARIES
from groupwise.cli.parser import Parser
from groupwise.cli.sampling_flags import add_answering
from groupwise.config import EpisodeOptions, defaults
from groupwise.errors import UsageError
from groupwise.eval.answerer import Answerer
from groupwise.rollout.collector import load_with_renderer
from groupwise.runs.display import Display
from groupwise.serve import require_extra
from groupwise.serve.codec import Codec
from groupwise.serve.service import Service
from groupwise.system.ports import LOOPBACK, is_loopback
from groupwise.system.signals import signals_to

KEY_VARIABLE = "GROUPWISE_SERVE_KEY"


def serve(argv: Sequence[str]) -> None:
    parser = Parser("serve", "--model MODEL|RUN [flags]", SUMMARIES["serve"])
    add_answering(
        parser,
        without=EpisodeOptions.model_fields,
        max_completion_length="The most tokens in a reply, unless the call says. Default: as in "
        "a run's evaluations.",
    )
    parser.add_argument("--port", type=int, default=8000, help="Default: 8000. 0 takes a free one.")
    parser.add_argument(
        "--host",
        default=LOOPBACK,
        help=f"Default: {LOOPBACK}. Any address but loopback needs a key in {KEY_VARIABLE}.",
    )
    flags, options, words = parser.read(argv)
    parser.refuse_extra(words)
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or is_loopback(flags.host)):
        raise UsageError(
            f"Other machines could reach --host {flags.host!r}, so it needs a key. Set "
            f"{KEY_VARIABLE} to a long random text, and give clients that as their API key."
        )
    if not key.isascii():
        raise UsageError(f"{KEY_VARIABLE} must be ASCII, since clients send it in a header.")
    require_extra("groupwise serve")
    from groupwise.serve.server import Server

    # The client runs any tools, so a run's own are neither started nor asked consent for.
    answerer = Answerer(options | defaults(*EpisodeOptions.model_fields), flags.task)
    answerer.expect_messages()
    config = answerer.config

    def find(given: str | None) -> Service | None:
        return service if not key or compare_digest((given or "").encode(), key.encode()) else None

    name = str(options.get("model"))
    with closing(Server(find, name, flags.host, flags.port)) as server:
        with Display(stderr=True) as display:
            display.phase("Loading the model")
            model, renderer = load_with_renderer(config)
            service = Service(config, Codec(config, renderer, model.info), model.sampler)
        # Python puts off a full collection in proportion to the objects that outlived the last one.
        # With the libraries' counted among those, finished calls would pile up for a long time.
        gc.freeze()
        gc.collect()
        with suppress(KeyboardInterrupt), signals_to(signal.default_int_handler), server:
            print(f"Serving {name} at {server.url}/v1. Ctrl-C stops it.", flush=True)
            service.run()
