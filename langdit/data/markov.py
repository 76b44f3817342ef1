"""Draws the token files of `data.source: markov`."""

from pathlib import Path
from typing import Any

import numpy as np

from langdit.config.corpus.chain import default_chain
from langdit.config.corpus.transitions_file import read_chain
from langdit.config.settings import DataSettings
from langdit.data.prepare import commit_tokens, token_type
from langdit.data.tokenizer import ChainTokenizer
from langdit.values import key
from langdit.workspace.stores.base import LocalStore

TOKENS = {"train": 2**23, "held_out": 2**20}
"""The length of each split's draw. It is no setting, so changing it would change runs under their ids."""
_SHOWN_TOKENS = 100


def prepare_draws(folder: Path, data: DataSettings) -> dict[str, Any]:
    """Fills a local folder with a draw for each split, the chain and last their manifest, which it gives."""
    chain = read_chain(Path(data.transitions), data.encoding) if data.transitions else default_chain()
    tokenizer = ChainTokenizer(chain)
    store = LocalStore(folder)
    for name, content in tokenizer.files().items():
        store.write(name, content)
    draws = {split: chain.draw(count, np.random.default_rng(key("markov", split))) for split, count in TOKENS.items()}
    for split, ids in draws.items():
        store.write(f"{split}.bin", ids.astype(token_type(tokenizer)).tobytes())
    summary = {
        "entropy_rate": chain.entropy_rate,
        "first": tokenizer.decode(draws["train"][:_SHOWN_TOKENS].tolist(), False),
    }
    return commit_tokens(folder, tokenizer, len(draws), summary)
