"""A flag that is given twice does not lose a value in silence."""

import pytest
from support import LLAMA, assert_refused, run

import onnx_cachefix


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["fix", "m", "-o", "a", "--output=b"], "--output/-o is given twice"),
        (["m", "-o", "a", "--quantize", "int4", "--quantize", "int8"], "--quantize is given twice"),
        (["inspect", "m", "--role", "x=tokens", "--role", "x=positions"], "--role is given twice for 'x'"),
        (["verify", "m", "f", "--device", 0, "--device", 1], "--device is given twice"),
        (["generate", "f", "--chat", "--no-chat"], "--chat/--no-chat is given twice"),
    ],
)
def test_a_flag_with_two_values_is_refused(arguments, words):
    assert_refused(run(*arguments), 2, words)


def test_two_roles_for_one_name_are_refused_in_python_too():
    with pytest.raises(onnx_cachefix.UsageError, match="--role is given twice for 'input_ids'"):
        onnx_cachefix.inspect(LLAMA.model, role=["input_ids=positions", "input_ids=tokens"])


def test_what_loses_nothing_may_be_repeated():
    roles = "--role", "input_ids=tokens", "--role", "cache_position=positions", "--role", "input_ids=tokens"

    assert run("inspect", LLAMA.model, "-q", "--quiet", *roles).returncode == 0
