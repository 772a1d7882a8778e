"""The errors that many parts share."""

import pytest

from groupwise.errors import UsageError, require


def test_one_command_installs_all_that_an_extra_lacks():
    with pytest.raises(UsageError, match=r"pip install absent_one absent_two$"):
        require("absent_one", "json", "absent_two", extra="some", purpose="This")
