"""OpenAI's and Anthropic's HTTP APIs in front of a sampler."""

from groupwise.errors import require


def require_extra(purpose: str) -> None:
    """Refuse to go on without the libraries that `serve.server` imports."""
    require("starlette", "uvicorn", extra="serve", purpose=purpose)
