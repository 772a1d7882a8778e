"""What the `agent` option names, and the environment variables that it runs with."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from typing import Any

import cloudpickle

from groupwise.agent.host import KEY_VARIABLES, Program
from groupwise.config.address import Address
from groupwise.errors import UsageError, first_line
from groupwise.system.secrets import is_secret_variable

_PROVIDERS = re.compile(
    r"""(?: (?:AZURE_)?OPENAI | ANTHROPIC | CLAUDE_CODE | AWS_BEARER | CEREBRAS | CO_API | COHERE
          | DASHSCOPE | DEEPINFRA | DEEPSEEK | FIREWORKS(?:_AI)? | GEMINI | GOOGLE_API
          | GOOGLE_GENAI | GROK | GROQ | LITELLM | MISTRAL | MOONSHOT(?:AI)? | OLLAMA | OPENROUTER
          | PERPLEXITY(?:AI)? | PYDANTIC_AI_GATEWAY | TOGETHER(?:AI)? | XAI
          | LANGCHAIN | LANGSMITH | LOGFIRE ) _.*""",
    re.VERBOSE | re.IGNORECASE,
)
"""The variables of model providers and of tracing services: keys, addresses and switches."""
_NO_TRACES = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
}
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)


def withheld_variables(key_names: Collection[str]) -> dict[str, str]:
    """Return the variables that the agent does not get. `key_names` hold the run's own keys."""
    variables = os.environ.items()
    return {n: value for n, value in variables if n in key_names or _PROVIDERS.fullmatch(n)}


def agent_environment(url: str, withheld: Collection[str]) -> dict[str, str]:
    """Return our environment with the SDKs pointed at `url`. A tool's own key stays in it."""
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    direct = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    direct = direct if direct == "*" else ",".join(filter(None, [direct, "127.0.0.1"]))
    return {
        "PYTHONHASHSEED": "0",  # Or a set's order would differ between a run and its resume.
        **inherited,
        **_NO_TRACES,
        **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"), url),
        **dict.fromkeys(KEY_VARIABLES, "none"),  # Each worker sets its own.
    }


def program_of(agent: Any, withheld: Mapping[str, str]) -> Program:
    """Return the `agent` option in the form in which another process can run it."""
    if isinstance(agent, Address):
        return _command(agent)
    if isinstance(agent, str):
        return agent
    remedy = "Make the client inside the function, or name the function as file.py:function."
    try:
        pickled: bytes = cloudpickle.dumps(agent)
    except Exception as error:
        raise UsageError(
            "The agent runs in other processes, but it uses an object that cannot be sent to them, "
            f"such as a client ({first_line(error)}). {remedy}"
        ) from error
    for name, value in withheld.items():
        if len(value) >= 8 and is_secret_variable(name, value) and value.encode() in pickled:
            raise UsageError(f"The agent has already read your own {name}. {remedy}")
    return pickled


def _command(command: Address) -> list[str]:
    """As in a shell, leading NAME=value words set variables."""
    words = command.words()
    name = next((word for word in words if not _ASSIGNMENT.fullmatch(word)), "")
    if not shutil.which(name):
        raise UsageError(
            f"agent is {command}, but there is no program {name!r}. Give path/to/file.py:function, "
            "or a command such as 'python agent.py'."
        )
    return words if name == words[0] else ["env", *words]
