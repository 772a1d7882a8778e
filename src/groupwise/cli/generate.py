"""`groupwise generate`."""

import sys
from collections.abc import Sequence

from groupwise.cli import SUMMARIES
from groupwise.cli.models import SAMPLING, SAMPLING_HELP, run_of, sampling_config
from groupwise.cli.options import Parser
from groupwise.data.problems import to_problem
from groupwise.errors import printable
from groupwise.rollout import SamplingParams
from groupwise.rollout.collector import Collector
from groupwise.runs.display import Display
from groupwise.tasks.loading import task_instruction


def generate(argv: Sequence[str]) -> None:
    parser = Parser("generate", '--model MODEL|RUN [flags] "prompt"', SUMMARIES["generate"])
    parser.add_options(SAMPLING, **SAMPLING_HELP, temperature="Default: 0, which is greedy.")
    parser.add_argument(
        "--task", help="Which of a run's tasks gives the system prompt. Default: its first."
    )
    own, options, words = parser.read(argv)
    if len(words) != 1:
        parser.error(f"generate takes one prompt, in quotes, but got {len(words)}")
    problem = to_problem(words[0], "The command")
    config = sampling_config(options, greedy=True)
    instruction = task_instruction(run_of(options.get("model")), own.task)
    config = config.replace(system_prompt=config.system_prompt or instruction)
    with Display(stderr=True) as display:
        display.phase("Loading the model")
        collector = Collector.load(config)
        params = SamplingParams(config.answer_budget, temperature=config.temperature)
        (group,) = collector.start(collector.prompts([problem]), params)(display.phase("Writing"))
    (completion,) = group.completions
    print(printable(group.prefill + completion.text))
    if completion.truncated:
        print(
            f"Cut off at {len(completion.ids)} tokens: see --max-completion-length.",
            file=sys.stderr,
        )
