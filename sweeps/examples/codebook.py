"""Writes codebook.safetensors: a GPT-2's embeddings of the 256 bytes and EOS, as their 32 principal components."""

import sys

from safetensors.torch import save_file
from transformers import AutoModel, AutoTokenizer

name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
stand_ins = map(chr, range(256, 512))  # GPT-2 spells the bytes that cannot be seen with these, in order.
tokens = [chr(byte) if chr(byte).isprintable() and byte != 32 else next(stand_ins) for byte in range(256)]
ids = AutoTokenizer.from_pretrained(name).convert_tokens_to_ids([*tokens, "<|endoftext|>"])
rows = AutoModel.from_pretrained(name).get_input_embeddings().weight[ids].detach()
left, sizes, _ = (rows - rows.mean(0)).svd()
save_file({"embedding": (left * sizes)[:, :32].contiguous()}, "codebook.safetensors")
