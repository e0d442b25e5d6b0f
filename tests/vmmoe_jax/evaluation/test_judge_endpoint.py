import math
import socket

import pytest

from data_prep.errors import UserError
from tests.judges import judge_server
from vmmoe_jax.evaluation import judge_endpoint
from vmmoe_jax.evaluation.judge_endpoint import EndpointJudge, parse_rating


@pytest.mark.parametrize(
    "reply", ["4", " 4.\n", "**4**", "Rating: 4/5", "4 out of 5", "4\nAll 3 agree.", "<think>2 or 3</think>\n4"]
)
def test_a_plain_rating_is_read(reply):
    assert parse_rating(reply) == 4


@pytest.mark.parametrize("reply", ["", "Good.", "0", "7", "45", "-3", "3 or 4", "3-4", "4/10", "<think>maybe 4"])
def test_no_rating_is_invented(reply):
    assert math.isnan(parse_rating(reply))


@pytest.mark.parametrize("ending", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_each_prompt_gets_its_own_rating_however_the_url_ends(ending):
    with judge_server(lambda prompt: prompt) as server:
        ratings = EndpointJudge("m", server.url.removesuffix("/v1") + ending).rate(list("51432"))
    assert ratings.tolist() == [5, 1, 4, 3, 2]
    assert {(path, request["model"]) for path, _, request in server.requests} == {("/v1/chat/completions", "m")}


def test_text_reaches_neither_a_proxy_nor_the_target_of_a_redirect(monkeypatch):
    with judge_server(lambda _: "3") as other, judge_server(lambda _: (307, {"Location": other.url}, b"")) as server:
        for variable in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(variable, other.url)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(UserError, match="redirect"):
            EndpointJudge("m", server.url).rate(["private"])
    assert len(server.requests) == 1 and not other.requests


def test_only_our_own_variable_supplies_a_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    with judge_server(lambda _: "3") as server:
        for key in ("", "ours\n"):
            monkeypatch.setenv("VMMOE_JUDGE_API_KEY", key)
            EndpointJudge("m", server.url).rate(["text"])
    assert [headers.get("Authorization") for _, headers, _ in server.requests] == [None, "Bearer ours"]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [((404, {}, b"no such\nmodel"), "404.*no such"), ((401, {}, b""), "API_KEY"), ((200, {}, b"<p>"), "completion")],
)
def test_a_bad_answer_is_explained(reply, cause):
    with judge_server(lambda _: reply) as server, pytest.raises(UserError, match=cause):
        EndpointJudge("m", server.url).rate(["text"])


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setattr(judge_endpoint, "TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="timed out"):
        EndpointJudge("m", f"http://127.0.0.1:{silent.getsockname()[1]}").rate(["text"])


@pytest.mark.parametrize("url", ["", "localhost:8000", "ftp://localhost", "http://localhost:x", "http://a:b@localhost"])
def test_a_malformed_url_is_refused_before_anything_is_sent(url):
    with pytest.raises(UserError, match="must look like"):
        EndpointJudge("m", url)
