"""A transformers model as the judge. Its rating is an expectation over the five digits, so no prose is parsed."""

import copy
import inspect
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from data_prep.errors import UserError, needs_extra
from vmmoe_jax.evaluation.judge import RATINGS

with needs_extra("decode"):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

Tokens = tuple[int, ...]

_SLOT = "PROMPT-GOES-HERE"


class LocalJudge:
    def __init__(self, name_or_folder: str) -> None:
        self.name = Path(name_or_folder).resolve().name if Path(name_or_folder).is_dir() else name_or_folder
        on_gpu = torch.cuda.is_available()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name_or_folder, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                name_or_folder, dtype="auto" if on_gpu else torch.float32, trust_remote_code=False
            )
            self._model = model.to("cuda" if on_gpu else "cpu").eval()
        except Exception as error:  # the hub, the config, the weights and the tokenizer each fail in their own way
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            raise UserError(f"cannot load the judge {name_or_folder} ({cause:.200})") from error

        # transformers is renaming this argument, and a model ignores a name that it does not know.
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        if self._cache_name not in parameters:
            raise UserError(f"the judge {self.name} is not a transformer with a key-value cache: choose another")

        before, _, after = self._template().partition(_SLOT)
        self._opening = self._tokens(before)
        # Tokenizers disagree on whether a space joins the digit, so the closing is whatever the five answers share.
        answers = [self._tokens(f"{after}Rating: {rating}") for rating in RATINGS]
        self._closing = answers[0][:-1]
        self._digits = [answer[-1] for answer in answers]
        if _shared(answers) != len(self._closing) or len(set(self._digits)) != len(RATINGS):
            raise UserError(f"the judge {self.name} does not have a token for each of the digits 1 to 5")

    @torch.inference_mode()
    def rate(self, prompts: Sequence[str]) -> Float[np.ndarray, " prompts"]:
        # A corpus that spells out a special token must not be able to end the turn.
        tokens = [self._opening + self._tokens(text, split_special_tokens=True) + self._closing for text in prompts]
        longest = max(map(len, tokens))
        if longest > (limit := getattr(self._model.config, "max_position_embeddings", longest)):
            raise UserError(f"the judge {self.name} reads {limit} tokens, and a prompt has {longest}")
        try:
            ratings = dict(self._rate_branch(sorted(set(tokens)), 0, None))
        except torch.OutOfMemoryError as error:
            raise UserError(f"the judge {self.name} ran out of memory: choose a smaller one") from error
        return np.array([ratings[prompt] for prompt in tokens])

    def _rate_branch(self, prompts: Sequence[Tokens], done: int, cache: Any) -> Iterator[tuple[Tokens, float]]:
        """Walks the prompts as a tree, so a beginning that several share is read once. `cache` holds `done` tokens."""
        fork = _shared(prompts)
        if fork > done:
            # A forward pass extends the cache in place, and the sibling branches need it as it is.
            ids = torch.tensor([prompts[0][done:fork]], device=self._model.device)
            output = self._model(ids, use_cache=True, logits_to_keep=1, **{self._cache_name: copy.deepcopy(cache)})
            cache = getattr(output, self._cache_name)
        branches = defaultdict(list)
        for prompt in prompts:
            if len(prompt) > fork:
                branches[prompt[fork]].append(prompt)
            else:
                probabilities = output.logits[0, -1, self._digits].float().softmax(-1).cpu().numpy()
                yield prompt, float(probabilities @ RATINGS)
        for branch in branches.values():
            yield from self._rate_branch(branch, fork, cache)

    def _template(self) -> str:
        if not self._tokenizer.chat_template:
            return f"{self._tokenizer.bos_token or ''}{_SLOT}\n"
        turn = [{"role": "user", "content": _SLOT}]
        return self._tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )

    def _tokens(self, text: str, **options: bool) -> Tokens:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, **options))


def _shared(sequences: Sequence[Tokens]) -> int:
    """The length of their common beginning."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 (these are not paths)
