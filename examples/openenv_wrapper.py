"""An OpenEnv server as an environment: `pip install openenv`, then start your server.

    OPENENV_URL=http://localhost:8000 groupwise train --model MODEL \
        --environment examples/openenv_wrapper.py:Remote

The server must allow a session for each episode of a step.
"""

import json
import os
from typing import Any

from openenv.core import GenericEnvClient


class Remote:
    def __init__(self) -> None:
        self._client = GenericEnvClient(os.environ["OPENENV_URL"]).sync()
        self._client.connect()

    def reset(self, seed: int) -> str:
        self._total = 0.0
        return self._observed(self._client.reset(seed=seed))

    def act(self, message: str) -> str:
        """Act in the environment, and see what follows.

        Args:
            message: The action.
        """
        try:
            return self._observed(self._client.step({"message": message}))
        except RuntimeError:  # The server has refused the action, which the model should hear.
            raise
        except Exception as error:  # A ConnectionError is never held against the model.
            raise ConnectionError(error) from error

    def get_reward(self) -> float:
        return self._total

    def _observed(self, result: Any) -> str:
        self._total += result.reward or 0.0
        self.episode_done = result.done
        return json.dumps(result.observation)
