"""Every setting of a run.

Defaults are frozen: a fingerprint holds only what differs from them, so that a new setting moves no identity.
"""

from langdit.config.settings.data import MARKOV, TEXT_SETTINGS, DataSettings, MixEntry, ReadingSettings
from langdit.config.settings.groups import (
    BYTE_VOCABULARY,
    TRUTH,
    ContinueFrom,
    EvalSettings,
    InitFrom,
    ModelSettings,
    Protocol,
    ReportSettings,
    ResourceSettings,
    TrainSettings,
)
from langdit.config.settings.spec import RunSpec

__all__ = [
    "BYTE_VOCABULARY",
    "MARKOV",
    "TEXT_SETTINGS",
    "TRUTH",
    "ContinueFrom",
    "DataSettings",
    "EvalSettings",
    "InitFrom",
    "MixEntry",
    "ModelSettings",
    "Protocol",
    "ReadingSettings",
    "ReportSettings",
    "ResourceSettings",
    "RunSpec",
    "TrainSettings",
]
