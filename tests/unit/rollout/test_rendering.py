import pytest

from groupwise import Config, UsageError
from groupwise.rollout.rendering import Renderer
from tests.helpers import tiny
from tests.helpers.rows import to_problem

USER = {"role": "user", "content": "Q"}


def render(row, template=tiny.TEMPLATE, **options):
    config = Config(tokenizer=tiny.tokenizer(template), **options)
    return Renderer(config).render(to_problem(row, "row"))


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ("Q", {}, "<s>u:Q<turn>a:"),
        ("Q", {"system_prompt": "S"}, "<s>s:S<turn>u:Q<turn>a:"),
        ({"prompt": "Q", "system": "own"}, {"system_prompt": "S"}, "<s>s:own<turn>u:Q<turn>a:"),
        ([USER, {"role": "assistant", "content": "So"}], {}, "<s>u:Q<turn>a:So"),
        ("Q", {"prompt_template": "{prompt} \\boxed{}"}, "<s>u:Q \\boxed{}<turn>a:"),
        ("Q", {"prompt_format": "plain", "system_prompt": "S"}, "S\n\nUser: Q\nAssistant:"),
        ("Q", {"prompt_format": "raw"}, "Q"),
        ("Q", {"template": None}, "User: Q\nAssistant:"),
    ],
)
def test_prompt_formats(row, options, expected):
    assert render(row, **options) == expected


def test_template_mistakes_are_explained():
    with pytest.raises(UsageError, match="no chat template"):
        render("Q", template=None, prompt_format="chat")
    with pytest.raises(UsageError, match="No system role"):
        render("Q", template="{{ raise_exception('No system role') }}")


def test_tags_survive_decoding_even_as_special_tokens():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["</think>"], special_tokens=True)
    ids = tokenizer("x</think>4</s>").input_ids
    assert Renderer(Config(tokenizer=tokenizer)).decode(ids) == "x</think>4"
