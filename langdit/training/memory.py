"""Chooses how many rows are trained or evaluated at once, and recognises the error when they did not fit."""

import torch

from langdit.config.settings import RunSpec
from langdit.formulations.language_model import LanguageModel
from langdit.model.head.blocked import block_bytes

_CPU_ACTIVATION_BYTES = 2 * 2**30
_CHUNK_TOKENS = {"cpu": 8192, "cuda": 65536}
_CACHES_IN_A_TRAINING_ROW = 12
"""For each token and layer, training keeps 24 values of the model's width, and the cache two."""
_MOST_CACHED_ROWS = 256
_USABLE_SHARE = 0.85
_SAMPLED_STATE_BYTES = 64
"""For each value of a one-hot state. A sampler holds several copies of it, most of them in float64."""
_BYTES_PER_PARAMETER = 36
"""Weights, average, two moments, gradient and its exchange buffer, and the vocabulary's working copies."""


def needed_bytes(device: torch.device, share: float, activation_bytes: int, parameters: int) -> int:
    """Returns the most memory that a run needs: its activations, its parameters' copies, and one block of logits."""
    return activation_bytes + _BYTES_PER_PARAMETER * parameters + block_bytes(device, share)


def usable_gpu_bytes(device: torch.device, share: float) -> float:
    """Returns the memory that a run with this share of a GPU can count on."""
    return float(torch.cuda.get_device_properties(device).total_memory * share * _USABLE_SHARE)


def fitting_micro_batch(
    device: torch.device, share: float, row_bytes: int, parameters: int, cpu_room: float = _CPU_ACTIVATION_BYTES
) -> int:
    """Returns the largest power of two of rows that fits. A formula decides, not a trial, so it is always the same."""
    room = cpu_room
    if device.type == "cuda":
        room = usable_gpu_bytes(device, share) - needed_bytes(device, share, 0, parameters)
    return 1 << (max(int(room // row_bytes), 1).bit_length() - 1)


def one_hot_rows(spec: RunSpec, device: torch.device) -> int:
    """Returns how many rows of one-hot states can be sampled in the memory that is set aside for a block of logits."""
    row_bytes = _SAMPLED_STATE_BYTES * spec.data.length * spec.model.vocab_rows
    return max(block_bytes(device, spec.resources.gpu_share) // row_bytes, 1)


def chunk_rows(spec: RunSpec, device: torch.device) -> int:
    """The most rows that are sampled or measured at once on the device."""
    rows = max(_CHUNK_TOKENS["cuda" if device.type == "cuda" else "cpu"] // spec.data.length, 1)
    return min(rows, one_hot_rows(spec, device)) if spec.traits.one_hot else rows


def rows_at_once(model: LanguageModel, micro_batch: int, *, gradients: bool) -> int:
    """The most rows that fit in memory, given the rows that training takes at once."""
    # Without gradients a row needs far less memory than in training. With them, two passes are kept, in float32.
    if model.device.type == "cuda":
        fitting = max(micro_batch // 4, 1) if gradients else 4 * micro_batch
    else:
        fitting = micro_batch if gradients else 8 * micro_batch
    return min(chunk_rows(model.spec, model.device), fitting)


def rows_token_by_token(micro_batch: int) -> int:
    """The most rows that are sampled at once with a key-value cache. With few, a call mostly reads weights."""
    return min(_CACHES_IN_A_TRAINING_ROW * micro_batch, _MOST_CACHED_ROWS)


def memory_warning(
    device: torch.device, share: float, row_bytes: int, parameters: int, scorer_bytes: int
) -> str | None:
    """Returns a warning if the GPU may be too small. The scorer runs between steps, so it takes the rows' place."""
    if device.type != "cuda":
        return None
    usable = usable_gpu_bytes(device, share)
    causes = [
        (2 * row_bytes, "Training two rows at once", "the micro-batch is 1, which is slow and may still not fit"),
        (scorer_bytes, "Scoring", "evaluation may run out of memory. A smaller eval.scorer would need less"),
    ]
    for extra, what, outcome in causes:
        needed = needed_bytes(device, share, extra, parameters)
        if needed > usable:
            advice = "Raise resources.gpu_share" if share < 1 else "Use a larger GPU or a smaller scale"
            return (
                f"{what} needs up to {needed / 2**30:.1f} GiB, and this run can count on {usable / 2**30:.1f}, so "
                f"{outcome}. {advice}."
            )
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the error is a failed allocation, on a CPU or a GPU."""
    on_cpu = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)
