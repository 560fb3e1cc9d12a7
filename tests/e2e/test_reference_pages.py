"""The generated pages say what the declarations say."""

import re

import pytest

from profile_generation.protocol.names import WARNINGS
from scripts.write_reference import DOCS, PAGES
from tests.e2e.test_public_names import public_names


@pytest.mark.parametrize("page", PAGES)
def test_a_generated_page_is_current(page):
    assert (DOCS / page).read_text() == PAGES[page](), "run: python -m scripts.write_reference"


def test_every_flag_of_every_command_is_on_the_page():
    flags = {flag for group, names in public_names().items() if group.startswith("flags") for flag in names}
    assert flags - set(re.findall(r"--?[\w-]+", PAGES["flags.md"]())) == {"--version"}


def test_a_warning_names_only_real_flags():
    named = set(re.findall(r"`(--?[\w-]+)", " ".join(" ".join(each) for each in WARNINGS.values())))
    assert named and named <= {*public_names()["flags of throughput"]}
