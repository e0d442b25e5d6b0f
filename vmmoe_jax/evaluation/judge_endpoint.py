"""An OpenAI-compatible server as the judge: Ollama, vLLM, llama.cpp.

`http.client` knows neither proxies nor redirects, so corpus text reaches the named host and no other.
"""

import http.client
import json
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import numpy as np
from jaxtyping import Float

from data_prep.errors import UserError
from vmmoe_jax.evaluation.judge import RATINGS

KEY_VARIABLE = "VMMOE_JUDGE_API_KEY"
TIMEOUT_SECONDS = 120  # a server may load its model on the first request
AT_ONCE = 4
MAX_REPLY_BYTES = 1 << 20
CONNECTIONS = {"http": (http.client.HTTPConnection, 80), "https": (http.client.HTTPSConnection, 443)}


class EndpointJudge:
    def __init__(self, model: str, url: str) -> None:
        """Checks the URL, and sends nothing yet."""
        self._model = model
        self.name = model.rpartition("/")[2] if model.startswith(("/", ".", "~")) else model  # servers take paths
        try:
            parts = urlsplit(url)
            self._connection, usual_port = CONNECTIONS[parts.scheme]
            self._host, self._port = parts.hostname or "", parts.port or usual_port
        except (ValueError, KeyError):
            self._host = ""
        if not self._host or parts.username is not None or parts.query:
            raise UserError(f"--judge-url must look like http://localhost:11434/v1, with any key in {KEY_VARIABLE}")
        self._path = (parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1") + "/chat/completions"
        self._who = f"the judge at {parts.scheme}://{parts.netloc}{self._path}"
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise UserError(f"{KEY_VARIABLE} holds characters that a key cannot have")
            self._headers["Authorization"] = f"Bearer {key}"

    def rate(self, prompts: Sequence[str]) -> Float[np.ndarray, " prompts"]:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            return np.array([parse_rating(reply) for reply in pool.map(self._ask, prompts)])

    def _ask(self, prompt: str) -> str:
        messages = [{"role": "user", "content": prompt}]
        request = json.dumps({"model": self._model, "messages": messages, "temperature": 0, "max_tokens": 32})
        try:
            with closing(self._connection(self._host, self._port, timeout=TIMEOUT_SECONDS)) as connection:
                connection.request("POST", self._path, request, self._headers)
                response = connection.getresponse()
                body = response.read(MAX_REPLY_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise UserError(f"{self._who} cannot be reached ({error!r:.200})") from error
        if 300 <= response.status < 400:
            raise UserError(f"{self._who} answered with a redirect, which is never followed: name the final URL")
        if response.status in (401, 403):  # the body may quote the key
            raise UserError(f"{self._who} refused the request ({response.status}): check {KEY_VARIABLE}")
        if response.status != 200:
            raise UserError(f"{self._who} answered {response.status}: {body[:200].decode(errors='replace')!r}")
        try:
            content = json.loads(body)["choices"][0]["message"]["content"]
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{self._who} did not answer with a chat completion") from error
        return content if isinstance(content, str) else ""


def parse_rating(reply: str) -> float:
    """The one number on the answer's first line, if it is a rating. Anything else is NaN, never a guess."""
    answer = reply.rpartition("</think>")[2].strip()
    line = re.sub(r"(/|out of) ?5\b", "", answer.partition("\n")[0])
    numbers = [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", line)]
    is_rating = "<think>" not in answer and len(numbers) == 1 and RATINGS[0] <= numbers[0] <= RATINGS[-1]
    return numbers[0] if is_rating else math.nan
