"""What `check` and `plan` hide."""

import pytest

from fleet.settings.show import hide, hide_arguments


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:s3cret@proxy:3128", "http://***@proxy:3128"),
        ("host=db password=s3cret user=me", "host=db password=*** user=me"),
        ("HF_TOKEN=s3cret serve --api-key 's3cret too' --port 1", "HF_TOKEN=*** serve --api-key *** --port 1"),
        ("  auth_key: s3cret", "  auth_key: ***"),
        ('{"size": 1, "api_keys":["s3cret", "two"], "n": 2}', '{"size": 1, "api_keys":***, "n": 2}'),
        ("--max-tokens 5 --api-key-file keys.txt http://monkey:8000@2",) * 2,
    ],
)
def test_secrets_are_hidden_wherever_they_stand_in_a_text(text, shown):
    assert hide(text) == shown


def test_the_argument_after_a_secret_option_is_hidden():
    argv = ["token", "a", "--api-key", "s3cret", "--use-token", "--hf_token=s3cret"]
    assert hide_arguments(argv) == ["token", "a", "--api-key", "***", "--use-token", "--hf_token=***"]
