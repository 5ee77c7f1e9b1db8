"""The request loop: questions are answered in turn, and a request that is given up is cancelled."""

import pytest

from pytest_infer.engine.channel import Channel


def scripted(*incoming):
    """A channel that receives these messages, and the list of what is done to it."""
    done = []
    return Channel(done.append, iter(incoming).__next__, lambda: done.append("cancelled")), done


def fail(message):
    raise KeyboardInterrupt


def test_each_question_is_answered_before_the_reply_is_returned():
    channel, done = scripted({"ask": {"n": 1}}, {"ask": {"n": 2}}, {"value": 7})
    reply = channel.request({"op": "build"}, lambda question: {"twice": 2 * question["n"]})
    assert reply == {"value": 7}
    assert done == [{"op": "build"}, {"twice": 2}, {"twice": 4}]


def test_a_request_is_cancelled_when_its_question_cannot_be_answered():
    channel, done = scripted({"ask": {}})
    with pytest.raises(KeyboardInterrupt):
        channel.request({"op": "build"}, fail)
    assert done == [{"op": "build"}, "cancelled"]


def test_a_request_is_cancelled_when_sending_it_is_interrupted():
    channel, done = scripted()
    with pytest.raises(KeyboardInterrupt):
        Channel(fail, channel.receive, channel.cancel).request({"op": "run"})
    assert done == ["cancelled"]
