"""The table of samples."""

from langdit.report.table import Table
from langdit.stats.results import Study

SAMPLE_IDS = (0, 1, 2)
_SAMPLE_CHARACTERS, _PROMPT_CHARACTERS = 240, 60
_PROMPTS = "The end of a prompt is in brackets."


def samples_table(study: Study) -> Table:
    """The same ids at the same seed for every variant. They are never picked."""
    rows, seed = [], study.seeds[0]
    for name in study.variants:
        reading = study.reading(name)
        if seed in set(reading.rows["seed"]):
            texts = [
                f"[{sample['prompt'][-_PROMPT_CHARACTERS:]}]{sample['text']}" if "prompt" in sample else sample["text"]
                for sample in reading.samples(study.read_samples, seed)
                if sample["sample_id"] in SAMPLE_IDS
            ]
            cut = [text[:_SAMPLE_CHARACTERS] + "..." * (len(text) > _SAMPLE_CHARACTERS) for text in texts]
            rows.append(
                {"Variant": study.label(name), "Step": f"{reading.step:,}"}
                | {f"Sample {index}": text for index, text in zip(SAMPLE_IDS, cut, strict=False)}
            )
    prompted = bool(study.shown()["prompt_tokens"].any())
    return Table(
        "samples",
        f"Samples by fixed id, at seed {seed}",
        rows,
        ["A sample's id fixes its noise, so a column starts from the same state.", *[_PROMPTS] * prompted],
    )
