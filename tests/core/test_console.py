import logging
import unicodedata
from logging.handlers import BufferingHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastgrpo.core import console


@given(st.text(st.characters(categories=["Cc", "Cs", "L"])))
def test_printable_text_has_no_control_characters(text):
    shown = console.printable(text)
    assert {each for each in shown if unicodedata.category(each) in ("Cc", "Cs")} <= {"\t", "\n"}
    assert console.printable(shown) == shown


def test_ordinary_text_is_printed_as_it_is():
    text = "a\tb\n\\frac{1}{2} é 日本語 👩\u200d🔬"
    assert console.printable(text) == text


def test_the_log_spells_escapes_out(capsys):
    with console.logs_on_stderr():
        logging.getLogger("fastgrpo.data").warning("The column %s", "\x1b[2Jname")
    assert capsys.readouterr().err == "The column \\x1b[2Jname\n"


def test_a_caller_s_handler_is_filtered_until_the_outermost_call_ends(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "from-the-environment")
    handler = BufferingHandler(capacity=10)
    logger = logging.getLogger("fastgrpo")
    monkeypatch.setattr(logger, "handlers", [handler])
    with pytest.raises(ZeroDivisionError), console.logs_on_stderr():
        with console.logs_on_stderr():
            logger.warning("inner %s", "from-the-environment")
        logger.warning("outer %s", "from-the-environment")
        raise ZeroDivisionError
    assert [record.getMessage() for record in handler.buffer] == ["inner [hidden]", "outer [hidden]"]
    assert handler.filters == []
