"""A sequence classifier as a reward model."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from groupwise.backends.pytorch.device import DEVICE_LIMITS, choose_device, choose_dtype
from groupwise.config import ModelOptions
from groupwise.errors import UsageError, first_line, hub_fault, suggestion
from groupwise.types import Message

log = logging.getLogger(__name__)

Row = dict[str, list[int]]
"""One input's ids, and whatever else its tokenizer gives for each token."""


class TorchClassifier:
    def __init__(self, name: str, label: str | None, options: ModelOptions) -> None:
        self._name, self._device = name, choose_device(options)
        try:
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                name,
                dtype=choose_dtype(options, self._device),
                trust_remote_code=False,
                output_loading_info=True,
            )
            self._tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, truncation_side="left"
            )
        except (OSError, ValueError, ImportError) as error:
            fault = hub_fault(
                error,
                "Give the Hub name or the folder of a sequence classifier, or a function as "
                "path/to/file.py:function.",
            )
            raise UsageError(f"Cannot load the reward model {name}: {fault}") from error
        if missing := sorted(loading["missing_keys"]):
            raise UsageError(
                f"The reward model {name} has no trained weights for {', '.join(missing[:3])}, so "
                "its scores would be random. Give a model trained for sequence classification."
            )
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise UsageError(f"The reward model {name} has no tokenizer files. Add them.")
        self._model, self._config = model.to(self._device).eval(), model.config.get_text_config()
        self._label = self._label_index(label)
        positions = getattr(self._config, "max_position_embeddings", None)
        self._limit = min(self._tokenizer.model_max_length, positions or 2**31)
        self._has_padding = self._config.pad_token_id is not None
        self._warned = False

    def __call__(self, conversations: Sequence[Sequence[Message]]) -> list[float]:
        rows = [self._encode(conversation) for conversation in conversations]
        waiting = sorted(range(len(rows)), key=lambda index: -len(rows[index]["input_ids"]))
        scores: dict[int, float] = {}
        while waiting:
            room = 4 * DEVICE_LIMITS[self._device.type].micro_batch_tokens
            count = max(1, room // len(rows[waiting[0]]["input_ids"]))
            batch, waiting = waiting[:count], waiting[count:]
            scores.update(zip(batch, self._score([rows[index] for index in batch]), strict=True))
        return [scores[index] for index in range(len(rows))]

    def _label_index(self, label: str | None) -> int | None:
        labels = {text: index for index, text in self._model.config.id2label.items()}
        if len(labels) == 1:
            if label is not None:
                raise UsageError(f"The reward model {self._name} has one output. Name no label.")
            return None
        if label not in labels:
            hint = suggestion(label or "", labels)
            raise UsageError(
                f"The reward model {self._name} has the labels {', '.join(labels)}. Name the one "
                f"to reward, as in {self._name}:{list(labels)[-1]}.{hint}"
            )
        return int(labels[label])

    def _encode(self, conversation: Sequence[Message]) -> Row:
        tokenizer = self._tokenizer
        *asked, reply = (message["content"] for message in conversation)
        if tokenizer.chat_template:
            try:
                texts = [tokenizer.apply_chat_template(list(conversation), tokenize=False)]
            except TemplateError as error:
                raise UsageError(
                    f"The reward model {self._name}'s chat template refuses a prompt: "
                    f"{first_line(error)}. Change the row's messages, or the reward model."
                ) from error
        elif tokenizer.sep_token:  # An encoder, which was trained to take a pair.
            texts = ["\n\n".join(asked), reply]
        else:
            texts = ["\n\n".join(asked) + reply]
        settings: dict[str, Any] = {
            "add_special_tokens": not tokenizer.chat_template,
            "return_attention_mask": True,
        }
        row = tokenizer(*texts, verbose=False, **settings)
        if len(row["input_ids"]) > self._limit:
            row = tokenizer(*texts, truncation=True, max_length=self._limit, **settings)
            if not self._warned:
                self._warned = True
                log.warning(
                    "The reward model %s reads %d tokens, so it sees only the end of longer texts.",
                    self._name,
                    self._limit,
                )
        return dict(row)

    def _score(self, rows: Sequence[Row]) -> list[float]:
        if not self._has_padding:  # A decoder reads its score at the last id that is not this one.
            last = {row["input_ids"][-1] for row in rows}
            self._config.pad_token_id = min(set(range(len(last) + 1)) - last)
        inputs = {
            key: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[key]) for row in rows],
                batch_first=True,
                padding_value=self._config.pad_token_id if key == "input_ids" else 0,
            ).to(self._device)
            for key in rows[0]
        }
        with torch.inference_mode():
            logits = self._model(**inputs).logits.float()
        if self._label is None:
            scores = logits[:, 0]
        elif self._model.config.problem_type == "multi_label_classification":
            scores = logits[:, self._label].sigmoid()
        else:
            scores = logits.softmax(-1)[:, self._label]
        return list(scores.tolist())
