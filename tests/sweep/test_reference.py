"""The generated reference of settings."""

from langdit.config.dotted import flatten
from langdit.config.reference import COMMAND, settings_reference
from langdit.config.schema import description_of, documented_settings
from langdit.config.settings import RunSpec
from tests.support import ROOT


def test_the_page_is_up_to_date():
    page = (ROOT / "docs" / "reference" / "settings.md").read_text(encoding="utf-8")
    assert page == settings_reference(), f"The page is stale. Run: {COMMAND}"


def test_every_setting_has_a_row():
    page = settings_reference()
    for formulation in ("langflow", "plaid"):
        spec = RunSpec.model_validate({"formulation": {"name": formulation}, "train": {"optimizer": "muon"}})
        for key in flatten(spec):
            assert f"\n| `{key}` |" in page


def test_every_setting_is_described_in_a_sentence():
    for key, field in documented_settings().items():
        assert description_of(field).endswith("."), key
