"""Training's prompt as one chat template, which is all that other programs read."""

from pathlib import Path
from typing import Any

from groupwise.config import ModelSpec
from groupwise.errors import UsageError
from groupwise.export.images import example_image
from groupwise.rollout.prompting import PLAIN_NEXT_TURN
from groupwise.rollout.rendering import Renderer
from groupwise.types import Message, Problem, TokenIds

EXAMPLE = Problem("Zoë's café sold 1,250 buns at $0.80.\nHow much did it take?")

# These keep to the Jinja that llama.cpp's own engine knows. The newline after a tag is not output.
_SYSTEM = """\
{%- if messages[0]['role'] != 'system' %}
{%- set messages = [{'role': 'system', 'content': groupwise_system}] + messages %}
{%- endif %}
"""
# A message that is wrapped already stays as it is, for `groupwise eval` sends it so.
_WRAP = """\
{%- set groupwise = namespace(last=-1, messages=[]) %}
{%- for turn in messages %}
{%- if turn['role'] == 'user' %}{% set groupwise.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for turn in messages %}
{%- set text = turn['content'] %}
{%- if loop.index0 == groupwise.last and text is string
    and not (text.startswith(groupwise_around[0]) and text.endswith(groupwise_around[-1])) %}
{%- set wrapped = {'role': 'user', 'content': groupwise_around | join(text)} %}
{%- set groupwise.messages = groupwise.messages + [wrapped] %}
{%- else %}
{%- set groupwise.messages = groupwise.messages + [turn] %}
{%- endif %}
{%- endfor %}
{%- set messages = groupwise.messages %}
"""
# Training has each message as text, in which a tag stands for an image, and gives the model's own
# template only a user's images as parts. These two do the same, before and after the lines above.
_PARTS_AS_TEXT = """\
{%- set groupwise_flat = namespace(messages=[], text='', is_known=true) %}
{%- for turn in messages %}
{%- set groupwise_flat.text = '' %}
{%- set groupwise_flat.is_known = turn['content'] and turn['content'] is not string %}
{%- for part in (turn['content'] if groupwise_flat.is_known else []) %}
{%- if part['type'] == 'text' %}
{%- set groupwise_flat.text = groupwise_flat.text + part['text'] %}
{%- elif part['type'] in ['image', 'image_url'] %}
{%- set groupwise_flat.text = groupwise_flat.text + groupwise_image %}
{%- else %}
{%- set groupwise_flat.is_known = false %}
{%- endif %}
{%- endfor %}
{%- set flat = dict(turn, content=groupwise_flat.text) if groupwise_flat.is_known else turn %}
{%- set groupwise_flat.messages = groupwise_flat.messages + [flat] %}
{%- endfor %}
{%- set messages = groupwise_flat.messages %}
"""
_IMAGES_AS_PARTS = """\
{%- set groupwise_split = namespace(messages=[], parts=[]) %}
{%- for turn in messages %}
{%- set groupwise_split.parts = [] %}
{%- if turn['role'] == 'user' and turn['content'] is string
    and groupwise_image in turn['content'] %}
{%- for text in turn['content'].split(groupwise_image) %}
{%- set groupwise_split.parts = groupwise_split.parts + ([] if loop.first else [{'type': 'image'}])
    + ([{'type': 'text', 'text': text}] if text else []) %}
{%- endfor %}
{%- endif %}
{%- set split = dict(turn, content=groupwise_split.parts) if groupwise_split.parts else turn %}
{%- set groupwise_split.messages = groupwise_split.messages + [split] %}
{%- endfor %}
{%- set messages = groupwise_split.messages %}
"""
_TRANSCRIPTS = {
    "raw": r"""{%- for turn in messages %}
{%- if not loop.first %}{{ '\n\n' }}{% endif %}{{ turn['content'] }}
{%- endfor %}""",
    "plain": r"""{%- for turn in messages %}
{%- if not loop.first %}{{ '\n' }}{% endif %}
{%- if turn['role'] == 'system' %}{{ turn['content'] + '\n' }}
{%- else %}{{ turn['role'] | title }}{{ ': ' + turn['content'] }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\nAssistant:' }}{% endif %}""",
}


class Prompting:
    def __init__(self, spec: ModelSpec, *, carries_images: bool = True) -> None:
        self.renderer = Renderer(spec)
        self.image_marker = self.renderer.images.marker if carries_images else None
        """What the model's own template writes for an image. None if the export takes none."""
        self.tokenizer = self.renderer.tokenizer
        is_chat = self.renderer.format == "chat"
        template = self.tokenizer.get_chat_template(self.renderer.template) if is_chat else None
        self.spec = spec.replace(prompt_format=self.renderer.format, chat_template=template)
        """With nothing left to the tokenizer, whose template the export replaces."""
        self.example_ids = self.renderer.encode([EXAMPLE])[0].ids
        first = self.example_ids[0]
        self.adds_bos = first == self.tokenizer.bos_token_id == self.tokenizer.encode("a")[0]
        """Whether the tokenizer puts a BOS before any text, and training's prompts had one too."""

        added = self.tokenizer.get_added_vocab()
        stops = [*spec.stop, *[PLAIN_NEXT_TURN] * (self.renderer.format == "plain")]
        self.stop_strings = [text for text in stops if text not in added]
        ids = [self.tokenizer.eos_token_id, *map(added.get, stops)]
        self.stop_ids: list[int] = [token for token in ids if token is not None]

    def template(self, *, wrap: bool = True) -> str:
        """The model's own template, after lines that supply what training supplied."""
        spec = self.spec
        # Set outright, since mlx-lm and llama.cpp always pass an enable_thinking of their own.
        lines = [_set(k, v) for k, v in spec.chat_template_kwargs.items() if k.isidentifier()]
        if self.image_marker:
            lines += [_set("groupwise_image", self.image_marker), _PARTS_AS_TEXT]
        if spec.system_prompt:
            lines += [_set("groupwise_system", spec.system_prompt), _SYSTEM]
        if spec.prompt_template and wrap:
            lines += [_set("groupwise_around", spec.prompt_template.split("{prompt}")), _WRAP]
        if spec.chat_template:
            return "".join([*lines, _IMAGES_AS_PARTS * bool(self.image_marker), spec.chat_template])
        opening = f"{{{{- {_literal(self._opening())} }}}}"
        return "".join([*lines, opening, _TRANSCRIPTS[spec.prompt_format]])

    def save_tokenizer(self, folder: Path) -> None:
        self.renderer.save_tokenizer(folder, self.template())

    def check(self, tokenizer: Any, template: str | None = None) -> None:
        """Refuse a tokenizer that, told nothing of the run, does not give training's ids."""
        self._check(tokenizer, template, EXAMPLE.messages, self.example_ids)

    def check_images(self, tokenizer: Any) -> None:
        """Refuse a tokenizer whose template does not put an image part where training did."""
        assert self.image_marker
        tag = example_image().tag
        trained = self.renderer.render(Problem(f"{tag}{EXAMPLE.prompt}"))
        expected = self.renderer.ids(trained.replace(tag, self.image_marker), starts=True)
        parts = [{"type": "image"}, {"type": "text", "text": EXAMPLE.prompt}]
        self._check(tokenizer, None, [{"role": "user", "content": parts}], expected)

    def _check(
        self, tokenizer: Any, template: str | None, messages: list[Message], expected: TokenIds
    ) -> None:
        ids = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, return_dict=False
        )
        if tuple(ids) != expected:
            raise UsageError(
                f"The export would prompt with {tokenizer.convert_ids_to_tokens(ids)}, where "
                f"training had {self.tokenizer.convert_ids_to_tokens(list(expected))}. "
                "Nothing was written. Use the run itself, with `groupwise generate`."
            )

    def _opening(self) -> str:
        """Text for the BOS that the tokenizer adds, as it will not to a template's output."""
        text = self.renderer.render(EXAMPLE)
        count = len(self.example_ids) - len(self._ids(text))
        opening = "".join(self.tokenizer.convert_ids_to_tokens(list(self.example_ids[:count])))
        # SentencePiece puts a space before a text, but not before what follows a special token.
        return opening if self._ids(opening + text) == self.example_ids else opening + " "

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))


def _set(name: str, value: Any) -> str:
    return f"{{%- set {name} = {_literal(value)} %}}\n"


def _literal(value: Any) -> str:
    """A value in Jinja, where a user's text must stay text."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if value is None or isinstance(value, int | float):
        return str(value).lower()
    escapes = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r"}
    return f"'{''.join(escapes.get(character, character) for character in str(value))}'"
