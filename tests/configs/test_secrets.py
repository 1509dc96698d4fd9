"""What is kept of a script's arguments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opgap.configs import secrets
from opgap.configs.errors import SettingError
from opgap.configs.loading import Request
from opgap.configs.secrets import STARS, decrypted, encrypted, with_stars, without_secrets


@pytest.mark.parametrize(
    ("given_text", "kept"),
    [
        ("--token hf_abc123", "--token *"),
        ("--token=hf_abc123 -q", "--token=* -q"),
        ("hub.key=abc hf_abc123", "hub.key=* *"),
        ("--password 1234", "--password *"),
        ("--token /abc+def== --out /tmp/a.pte", "--token * --out /tmp/a.pte"),
        ("--creds s3cret=abc", "--creds *"),
        ("--url https://me:pw@host/model", "--url *"),
        ("c2VjcmV0cw== --bits 4 ./model.pt", "* --bits 4 ./model.pt"),
    ],
)
def test_names_paths_and_short_words_stay(given_text, kept):
    assert with_stars(given_text.split()) == kept.replace("*", STARS).split()


@pytest.mark.parametrize(
    "arguments",
    [
        ["-ks3cr3t_t0ken"],
        ["--config", '{"hf_token":"s3cr3t_t0ken"}'],
        ["--header", "Authorization: Bearer s3cr3t_t0ken"],
        ["--hub=https://bob:s3cr3t_t0ken@host/model"],
    ],
)
def test_a_token_that_the_script_takes_out_of_an_argument_is_hidden_too(arguments):
    assert without_secrets("bad s3cr3t_t0ken!", secrets.secrets_in(arguments)) == f"bad {STARS}!"


@given(st.lists(st.text()), st.from_regex(r"[A-Za-z0-9][\w+/=-]{11,40}", fullmatch=True))
def test_any_arguments_come_back_and_a_token_is_in_none_of_the_kept_forms(others, token):
    arguments = [*others, "--token", token]
    assert decrypted(encrypted(arguments)) == arguments
    assert encrypted(once := encrypted(arguments))[-1] == once[-1]
    said = without_secrets(f"GET /x?auth={token} failed", secrets.secrets_in(arguments))
    assert token not in f"{once[-1]} {with_stars(arguments)[-1]} {said}"


def test_with_another_key_a_rerun_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "a.py").touch()
    stored = Request(script=("a.py", "--token", "hf_abc123"), folder=tmp_path).model_dump_json()
    (model,) = Request.model_validate_json(stored).load().models
    assert (model.arguments(), "abc123" in stored + repr(model)) == (
        ("--token", "hf_abc123"),
        False,
    )
    assert secrets.key_file().stat().st_mode & 0o077 == 0
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(secrets, "_cipher", secrets._cipher.__wrapped__)
    with pytest.raises(SettingError, match="again"):
        Request.model_validate_json(stored).load().models[0].arguments()
